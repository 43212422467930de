//! Reads what goes into `summary.md`, the page to read first.

mod render;

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use kops_cluster::Validation;
use kops_health::diagnosis::Diagnosis;
use kops_model::{Fault, snapshot::Snapshot, version::Version};
use serde_json::Value;

use super::Dump;
use crate::{bundle::BundlePath, json::text};

const MAX_SECTION_LINES: usize = 30;

/// Each section is absent until it has been read.
#[derive(Default)]
pub(super) struct Summary {
    pub(super) kops: Option<Version>,
    /// The folder of each machine that is visited, with its role and state, the most telling first.
    pub(super) nodes: Option<Vec<(BundlePath, String)>>,
    /// Each with its label, such as "Failure".
    findings: Option<Vec<(&'static str, String)>>,
    diagnosis: Option<Diagnosis>,
    skipped: Option<Vec<String>>,
    versions: Option<Vec<String>>,
    restarts: Option<Vec<String>>,
    warnings: Option<Vec<String>>,
}

pub(super) async fn collect(dump: &Dump<'_>) {
    let or_error = |lines: Result<Vec<String>, Fault>| {
        Some(lines.unwrap_or_else(|fault| vec![format!("Unknown: we {fault}")]))
    };
    futures::join!(
        validate(dump),
        async {
            let restarts = top_lines(dump, "/api/v1/pods", restart_line).await;
            dump.summary.borrow_mut().restarts = or_error(restarts);
        },
        async {
            let warnings = top_lines(dump, "/api/v1/events?fieldSelector=type%3DWarning", warning_line).await;
            dump.summary.borrow_mut().warnings = or_error(warnings);
        },
    );
}

async fn validate(dump: &Dump<'_>) {
    let unknown = |fault: &Fault| ("Unknown", format!("we {fault}"));
    let Validation { reading, report, .. } = match kops_cluster::validate(&dump.connection, 0).await {
        Ok(validation) => validation,
        Err(fault) => return dump.summary.borrow_mut().findings = Some(vec![unknown(&fault)]),
    };
    let failures =
        report.failures.iter().map(|it| ("Failure", format!("{} {}: {}", it.kind, it.name, it.summary())));
    let mut findings: Vec<_> = failures.chain(reading.errors.iter().map(unknown)).collect();
    if findings.is_empty() {
        findings.push(("Verdict", "The cluster is healthy.".into()));
    }
    findings.extend(
        report.warnings.iter().map(|it| ("Warning", format!("{} {}: {}", it.kind, it.name, it.message))),
    );
    {
        let mut summary = dump.summary.borrow_mut();
        summary.findings = Some(findings);
        summary.skipped =
            Some(report.skipped.iter().map(|it| format!("{}: {}", it.check, it.reason)).collect());
        summary.versions = Some(version_lines(&reading.snapshot));
    }
    let diagnosis = dump.connection.diagnose(&reading).await;
    dump.summary.borrow_mut().diagnosis = diagnosis;
}

/// The version in the spec, then one line for each combination of role and software among the Nodes.
fn version_lines(snapshot: &Snapshot) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(version) = &snapshot.specs.cluster.spec.kubernetes_version {
        lines.push(format!("Kubernetes in the spec: {version}"));
    }
    let mut counts = BTreeMap::<_, usize>::new();
    for node in snapshot.kube.iter().flat_map(|kube| &kube.nodes) {
        let info = &node.info;
        let key =
            (node.role().lower(), &info.kubelet_version, &info.container_runtime_version, &info.os_image);
        *counts.entry(key).or_default() += 1;
    }
    for ((role, kubelet, runtime, system), count) in counts {
        lines.push(format!("{count} x {role}: kubelet {kubelet}, {runtime}, {system}"));
    }
    lines
}

/// The lines that `line` makes of a list's items, highest rank first.
async fn top_lines<R: Ord>(
    dump: &Dump<'_>,
    path: &str,
    line: fn(Value) -> Option<(R, String)>,
) -> Result<Vec<String>, Fault> {
    // A troubled cluster has warnings by the hundred thousand, so only those that fit are kept.
    let best = RefCell::new(BTreeSet::new());
    let take = |item| {
        let (rank, line) = line(item)?;
        let mut best = best.borrow_mut();
        best.insert((Reverse(rank), line));
        if best.len() > MAX_SECTION_LINES + 1 {
            best.pop_last();
        }
        None::<()>
    };
    dump.connection.client().await?.list_served_json(path, take).await?;
    let mut lines: Vec<_> = best.into_inner().into_iter().map(|(_, line)| line).collect();
    if let Some(last) = lines.get_mut(MAX_SECTION_LINES) {
        *last = "and more".into();
    }
    Ok(lines)
}

/// Ranked by the number of restarts.
fn restart_line(pod: Value) -> Option<(u64, String)> {
    let statuses = ["initContainerStatuses", "containerStatuses"]
        .into_iter()
        .filter_map(|key| pod["status"][key].as_array())
        .flatten();
    let (count, worst) = statuses
        .filter_map(|status| Some((status["restartCount"].as_u64()?, status)))
        .max_by_key(|(count, _)| *count)?;
    let last = format!(
        "{} {}",
        text(worst, "/lastState/terminated/reason"),
        text(worst, "/lastState/terminated/finishedAt")
    );
    let (namespace, name) = (text(&pod, "/metadata/namespace"), text(&pod, "/metadata/name"));
    (count > 0).then(|| {
        (count, format!("{namespace}/{name}: {} restarted {count} time(s) {last}", text(worst, "/name")))
    })
}

/// Ranked by time.
fn warning_line(event: Value) -> Option<(String, String)> {
    let times = ["/series/lastObservedTime", "/lastTimestamp", "/eventTime", "/metadata/creationTimestamp"];
    let time = times.into_iter().map(|pointer| text(&event, pointer)).find(|time| !time.is_empty())?;
    let [kind, name, reason, message] =
        ["/involvedObject/kind", "/involvedObject/name", "/reason", "/message"]
            .map(|pointer| text(&event, pointer));
    Some((time.to_owned(), format!("{time} {kind} {name} ({reason}): {message}")))
}

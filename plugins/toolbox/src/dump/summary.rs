//! `summary.md`: the page to read first.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use kops_cli::terminal::one_line;
use kops_model::{Fault, snapshot::Snapshot, version::Version};
use serde_json::Value;

use super::{Dump, EarlyEnd};
use crate::{
    bundle::{Item, Status},
    json::text,
};

const MAX_SECTION_LINES: usize = 30;

/// Each section is absent until it has been read.
#[derive(Default)]
pub(super) struct Summary {
    pub(super) kops: Option<Version>,
    findings: Option<Vec<String>>,
    versions: Option<Vec<String>>,
    restarts: Option<Vec<String>>,
    warnings: Option<Vec<String>>,
}

pub(super) async fn collect(dump: &Dump<'_>) {
    let or_error = |lines: Result<Vec<String>, Fault>| {
        Some(lines.unwrap_or_else(|fault| vec![format!("Unknown: we {fault}")]))
    };
    futures::join!(
        async {
            let findings = validate(dump).await;
            dump.summary.borrow_mut().findings = or_error(findings);
        },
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

async fn validate(dump: &Dump<'_>) -> Result<Vec<String>, Fault> {
    let mut reading = dump.connection.read().await?;
    let follow_up = dump.connection.follow_up(&mut reading).await;
    let snapshot = &reading.snapshot;
    dump.summary.borrow_mut().versions = Some(version_lines(snapshot));

    let report = kops_health::check_with(snapshot, &follow_up, 0);
    let mut lines: Vec<_> = report
        .failures
        .iter()
        .map(|failure| format!("**Failure** {} {}: {}", failure.kind, failure.name, failure.summary()))
        .collect();
    lines.extend(reading.errors.iter().map(|fault| format!("**Unknown**: we {fault}")));
    if lines.is_empty() {
        lines.push("The cluster is healthy.".to_owned());
    }
    let skipped = reading.skipped.iter().chain(&report.skipped);
    lines.extend(skipped.map(|it| format!("Skipped {}: {}", it.check, it.reason)));
    lines.extend(
        report
            .warnings
            .iter()
            .map(|warning| format!("Warning {} {}: {}", warning.kind, warning.name, warning.message)),
    );
    Ok(lines)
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

fn section(title: &str, lines: Option<&[String]>) -> String {
    let mut text = format!("\n## {title}\n\n");
    match lines {
        None => text += "Not read.\n",
        Some([]) => text += "None.\n",
        Some(lines) => {
            text.extend(lines.iter().take(MAX_SECTION_LINES).map(|line| format!("- {}\n", one_line(line))));
            if lines.len() > MAX_SECTION_LINES {
                text += &format!("- and {} more\n", lines.len() - MAX_SECTION_LINES);
            }
        }
    }
    text
}

impl Summary {
    pub(super) fn render(&self, cluster: &str, items: &[Item], early_end: Option<EarlyEnd>) -> String {
        let mut missing: Vec<_> = items.iter().filter(|item| item.status != Status::Ok).collect();
        missing.sort_by_key(|item| (item.status == Status::Skipped, item.path.as_str().matches('/').count()));
        let describe = |item: &&Item| {
            format!(
                "`{}` ({:?}): {}",
                item.path.as_str(),
                item.status,
                item.error.as_deref().unwrap_or_default()
            )
        };
        let missing: Vec<_> = early_end
            .map(|why| format!("The dump ended early, since {why}."))
            .into_iter()
            .chain(missing.iter().map(describe))
            .collect();
        let kops = self.kops.iter().map(|version| format!("kOps that last updated the cluster: {version}"));
        let versions: Vec<_> = kops.chain(self.versions.iter().flatten().cloned()).collect();
        [
            format!(
                "# {}\n\nDumped at {:.0} by kops-plugins {}. Secrets were redacted by pattern, so look before you share. `index.json` lists every item.\n",
                one_line(cluster),
                Timestamp::now(),
                env!("CARGO_PKG_VERSION")
            ),
            section("Validation", self.findings.as_deref()),
            section("Versions", if versions.is_empty() { None } else { Some(&versions) }),
            section("Restarting pods", self.restarts.as_deref()),
            section("Recent warnings", self.warnings.as_deref()),
            section("What is missing", Some(&missing)),
        ]
        .concat()
    }
}

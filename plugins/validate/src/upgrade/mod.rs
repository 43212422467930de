//! `kops-validate upgrade`: says what an upgrade will break, before it does.

mod context;
mod evaluate;
mod field;
mod finding;
mod input;
mod live;
mod path;
mod read;
#[cfg(test)]
mod reference;
mod render;
mod rule_id;
mod rules;
mod support;

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use kops_cli::{Error, Exit, flags::ClusterFlags, output::Format};
use kops_cluster::Connection;
use kops_model::{Skipped, version::Version};

use self::{
    context::Upgrade,
    field::Field,
    finding::{Report, Severity, Versions},
    input::Documents,
    live::LiveData,
    rule_id::RuleId,
    support::NEWEST_KOPS,
};

/// Before this kOps minor, the rules are only the errors and those of 1.6 and 1.7.
const FULLY_COVERED: u64 = 20;

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// The kOps to upgrade with, such as 1.37
    #[arg(long, value_name = "VERSION")]
    kops: Version,
    /// The Kubernetes to upgrade to [default: the spec's]
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<Version>,
    /// The kOps that last updated the cluster [default: what the state store says]
    #[arg(long, value_name = "VERSION")]
    from_kops: Option<Version>,
    /// Judge the output of `kops get -o yaml` offline; repeatable, and - is stdin
    #[arg(short, long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    /// Exit 1 on a finding of this severity or worse
    #[arg(long, value_name = "SEVERITY", default_value = "error")]
    fail_on: Severity,
    /// Waive a rule; repeatable, or a comma list
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = RuleId, hide_possible_values = true)]
    ignore: Vec<String>,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Output {
    Table,
    Json,
    Yaml,
    Markdown,
}

fn unknown(message: String) -> Error {
    Error::new(Exit::Unknown, message)
}

/// A release that the rules do not know could break anything, so it is never a pass.
fn known(what: &str, version: Version) -> Result<Version, Error> {
    match (version.major(), version.minor()) {
        (1, 0..=NEWEST_KOPS) => Ok(version),
        (0, _) => Err(unknown(format!("there is no {what} {version}"))),
        _ => Err(unknown(format!(
            "{what} {version} is newer than these rules, which end at 1.{NEWEST_KOPS}; upgrade kops-plugins"
        ))),
    }
}

pub(crate) async fn run(flags: &Flags) -> Result<Exit, Error> {
    let kops = known("kOps", flags.kops.clone())?;
    let wanted = flags.kubernetes.clone().map(|version| known("Kubernetes", version)).transpose()?;
    let (documents, connection) = if flags.files.is_empty() {
        let connection = Connection::new(flags.cluster.locate(false)?)
            .with_alternative("`-f` still checks the specs that `kops get -o yaml` prints");
        (read::specs(&connection).await?, Some(connection))
    } else {
        let sources =
            futures::future::try_join_all(flags.files.iter().map(|file| kops_cli::input::read(file))).await?;
        (Documents::parse(&sources, flags.cluster.given_name())?, None)
    };
    let in_spec = Field::new("", Some(&documents.cluster)).at("spec.kubernetesVersion");
    let in_spec = match (in_spec.text().parse(), &wanted) {
        (Ok(version), _) => known("Kubernetes", version)?,
        (Err(_), Some(wanted)) if !in_spec.is_set() => wanted.clone(),
        (Err(_), None) if !in_spec.is_set() => {
            return Err(unknown("spec.kubernetesVersion is not set; pass --kubernetes".into()));
        }
        (Err(problem), _) => return Err(unknown(format!("spec.kubernetesVersion: {problem}"))),
    };
    let to = Versions { kops, kubernetes: wanted.unwrap_or(in_spec.clone()) };
    let live = match &connection {
        Some(connection) => read::live_data(connection, &documents).await,
        None => LiveData::default(),
    };

    let mut skipped = Vec::new();
    let kubernetes = live.running_kubernetes().unwrap_or(in_spec);
    // No kOps runs a Kubernetes above its own minor, so this guess hides no release that is crossed.
    let kops = flags.from_kops.clone().or(live.last_kops()).unwrap_or_else(|| {
        let oldest = Version::one(kubernetes.minor().min(to.kops.minor()));
        skipped.push(Skipped::new(
            "last kOps version",
            format!("unknown, so {oldest} is assumed; pass --from-kops"),
        ));
        oldest
    });
    let from = Versions { kops, kubernetes };
    if from.kops.minor() + 1 < FULLY_COVERED {
        skipped.push(Skipped::new("kOps before 1.20", "only its errors and the main changes are known"));
    }
    if documents.groups.is_empty() {
        skipped.push(Skipped::new("instance groups", "the input has none"));
    }
    let mut report = evaluate::evaluate(
        Upgrade { documents: &documents, live: &live, from: &from, to: &to },
        &flags.ignore,
    );
    report.skipped.extend(skipped);
    report.skipped.sort();
    conclude(&report, &live, flags)
}

/// A proven failure stands even when a source is down. Without one, a source that is down is no pass.
fn conclude(report: &Report, live: &LiveData, flags: &Flags) -> Result<Exit, Error> {
    let (format, text): (_, fn(&Report) -> String) = match flags.output {
        Output::Table => (Format::Table, render::text),
        Output::Markdown => (Format::Table, render::markdown),
        Output::Json => (Format::Json, render::text),
        Output::Yaml => (Format::Yaml, render::text),
    };
    format.print(report, || text(report))?;
    if report.findings.iter().any(|finding| finding.severity <= flags.fail_on) {
        return Ok(Exit::No);
    }
    live.failure()
        .map_or(Ok(Exit::Yes), |fault| Err(unknown(format!("the check is incomplete, since we {fault}"))))
}

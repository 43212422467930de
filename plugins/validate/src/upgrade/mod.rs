//! `kops-validate upgrade`: says what an upgrade will break, before it does.
//!
//! # How a rule is evaluated
//!
//! 1. The Cluster and InstanceGroup specs come from files (`files`, `input`) or from the state store (`read`).
//!    Without `-f`, `read` also fills a [`LiveData`] from the store, the cloud and the API server.
//! 2. The specs, the live data and the versions before and after make up an [`Upgrade`].
//! 3. A [`Rule`](rule::Rule) is an entry in one of the tables in `rules/`. It is passed over if its `when`
//!    does not cover these versions, and listed as skipped if live data that it `needs` was not read.
//!    Otherwise, if its `only_if` holds, its `check` returns a [`Hit`](hit::Hit) for each place that is
//!    affected. Each hit, with the rule's message and remedy, becomes a [`Finding`](report::Finding).
//! 4. `evaluate` runs the rules on the whole upgrade, then on each step of the upgrade `path`, and merges
//!    the findings into a [`Report`]. `render` turns that into text or Markdown.
//!
//! # How to add a rule
//!
//! 1. Add a `Rule` to the `RULES` table of the file in `rules/` that fits its topic.
//! 2. In that file's tests, add a case in which it fires and a near miss. The tests fail without them.
//! 3. If it needs live data that is not read yet, add a [`Need`](live::Need) and read it in `read`.
//! 4. Regenerate `docs/upgrade-rules.md` with `UPDATE_DOCS=1 cargo test --workspace --lib`.
//!
//! A new kOps release also needs its row in `support`.
//!
//! Throughout, a bare number is a minor version: `37` stands for kOps or Kubernetes 1.37.

mod context;
mod evaluate;
mod field;
mod files;
mod hit;
mod input;
mod live;
mod path;
mod read;
#[cfg(test)]
mod reference;
mod render;
mod report;
mod rule;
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
    input::Documents,
    live::LiveData,
    report::{Report, Severity, Versions},
    rule_id::RuleIdParser,
    support::NEWEST_KOPS,
};

/// The first kOps minor whose changes the rules cover in full. Of earlier releases they cover only the
/// errors, and the changes of 1.6 and 1.7.
const FIRST_FULLY_COVERED_KOPS: u64 = 20;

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
    /// Judge the output of `kops get -o yaml` offline; also a folder or a dump, repeatable, and - is stdin
    #[arg(short, long = "filename", value_name = "FILE", add = kops_cli::Complete::Paths)]
    files: Vec<PathBuf>,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Output,
    /// Exit 1 on a finding of this severity or worse
    #[arg(long, value_name = "SEVERITY", default_value = "error")]
    fail_on: Severity,
    /// Waive a rule; repeatable, or a comma list
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = RuleIdParser, hide_possible_values = true)]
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

/// Checks the upgrade that the flags describe, and prints the report.
pub(crate) async fn run(flags: &Flags) -> Result<Exit, Error> {
    require_known_release("kOps", &flags.kops)?;
    if let Some(kubernetes) = &flags.kubernetes {
        require_known_release("Kubernetes", kubernetes)?;
    }
    let (documents, connection) = load_specs(flags).await?;
    let spec_kubernetes = kubernetes_in_spec(&documents, flags)?;
    let live = match &connection {
        Some(connection) => read::live_data(connection, &documents).await,
        None => LiveData::default(),
    };

    let mut skipped = Vec::new();
    let to = Versions {
        kops: flags.kops.clone(),
        kubernetes: flags.kubernetes.clone().unwrap_or(spec_kubernetes.clone()),
    };
    let from = starting_versions(flags, &live, spec_kubernetes, &mut skipped);
    if from.kops.minor() + 1 < FIRST_FULLY_COVERED_KOPS {
        skipped.push(Skipped::new("kOps before 1.20", "only its errors and the main changes are known"));
    }
    if documents.groups.is_empty() {
        skipped.push(Skipped::new("instance groups", "the input has none"));
    }

    let upgrade = Upgrade { documents: &documents, live: &live, from: &from, to: &to };
    let mut report = evaluate::evaluate(&upgrade, &flags.ignore);
    report.skipped.extend(skipped);
    report.skipped.sort();
    print(&report, flags.output)?;

    // A finding fails the check even if a source was down. With no such finding, a source that was down
    // could have hidden one, so the check does not pass either.
    if report.findings.iter().any(|finding| finding.severity.is_at_least(flags.fail_on)) {
        return Ok(Exit::No);
    }
    match live.first_error() {
        Some(fault) => Err(cannot_check(format!("the check is incomplete, since we {fault}"))),
        None => Ok(Exit::Yes),
    }
}

fn cannot_check(message: String) -> Error {
    Error::new(Exit::Unknown, message)
}

/// Refuses a release that the rules do not know. Such a release could break anything, so it must not pass.
fn require_known_release(product: &str, version: &Version) -> Result<(), Error> {
    match (version.major(), version.minor()) {
        (1, 0..=NEWEST_KOPS) => Ok(()),
        (0, _) => Err(cannot_check(format!("there is no {product} {version}"))),
        _ => Err(cannot_check(format!(
            "{product} {version} is newer than these rules, which end at 1.{NEWEST_KOPS}; upgrade kops-plugins"
        ))),
    }
}

/// Reads the specs from the `-f` files, or else from the state store. The connection is `None` with `-f`,
/// which works offline.
async fn load_specs(flags: &Flags) -> Result<(Documents, Option<Connection>), Error> {
    if flags.files.is_empty() {
        let connection = Connection::new(flags.cluster.locate(false)?)
            .with_alternative("`-f` still checks the specs that `kops get -o yaml` prints");
        Ok((read::specs(&connection).await?, Some(connection)))
    } else {
        let sources = files::read(&flags.files).await?;
        Ok((Documents::parse(&sources, flags.cluster.given_name())?, None))
    }
}

/// The version in `spec.kubernetesVersion`, or the `--kubernetes` flag if the spec has none.
fn kubernetes_in_spec(documents: &Documents, flags: &Flags) -> Result<Version, Error> {
    let field = Field::new("", Some(&documents.cluster)).at("spec.kubernetesVersion");
    if !field.is_set() {
        let missing = || cannot_check("spec.kubernetesVersion is not set; pass --kubernetes".into());
        return flags.kubernetes.clone().ok_or_else(missing);
    }
    let version =
        field.text().parse().map_err(|problem| cannot_check(format!("spec.kubernetesVersion: {problem}")))?;
    require_known_release("Kubernetes", &version)?;
    Ok(version)
}

/// The versions that the upgrade starts from. If the kOps version has to be guessed, `skipped` says so.
fn starting_versions(
    flags: &Flags,
    live: &LiveData,
    spec_kubernetes: Version,
    skipped: &mut Vec<Skipped>,
) -> Versions {
    let kubernetes = live.oldest_api_server().cloned().unwrap_or(spec_kubernetes);
    if let Some(kops) = flags.from_kops.as_ref().or(live.last_kops.as_ref()) {
        return Versions { kops: kops.clone(), kubernetes };
    }
    // No kOps runs a Kubernetes minor above its own, so the real kOps is at least this new. Guessing the
    // oldest possible one may report a change that is already behind the cluster, but never hides one.
    let kops = Version::one(kubernetes.minor().min(flags.kops.minor()));
    skipped
        .push(Skipped::new("last kOps version", format!("unknown, so {kops} is assumed; pass --from-kops")));
    Versions { kops, kubernetes }
}

fn print(report: &Report, output: Output) -> Result<(), Error> {
    match output {
        Output::Table => Format::Table.print(report, || render::text(report)),
        Output::Markdown => Format::Table.print(report, || render::markdown(report)),
        Output::Json => Format::Json.print(report, String::new),
        Output::Yaml => Format::Yaml.print(report, String::new),
    }
}

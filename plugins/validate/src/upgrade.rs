//! `kops-validate upgrade`: says what an upgrade will break, before it does.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use kops_cli::{Error, Exit, flags::ClusterFlags, output::Format};
use kops_cluster::Connection;
use kops_model::version::Version;
use kops_upgrade::{Check, RuleIdParser, Severity};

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
    let mut check = Check::new(flags.kops.clone());
    check.kubernetes = flags.kubernetes.clone();
    check.from_kops = flags.from_kops.clone();
    check.ignored = flags.ignore.clone();
    check.require_known_releases()?;
    let report = if flags.files.is_empty() {
        let connection = Connection::new(flags.cluster.locate(false)?)
            .with_alternative("`-f` still checks the specs that `kops get -o yaml` prints");
        check.of_cluster(&connection).await?
    } else {
        check.of_files(&flags.files, flags.cluster.given_name()).await?
    };
    let passes = report.passes(flags.fail_on);
    match flags.output {
        Output::Table => {
            Format::Table.print_with_verdict(&report, matches!(passes, Ok(true)), || report.text())
        }
        Output::Markdown => kops_cli::output::print(&report.markdown()),
        Output::Json => Format::Json.print(&report, String::new),
        Output::Yaml => Format::Yaml.print(&report, String::new),
    }?;
    Ok(if passes? { Exit::Yes } else { Exit::No })
}

//! Runs the user's kOps, with a list of arguments and never through a shell.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, ValueHint};
use kops_cli::{
    Error, Exit,
    flags::{ClusterFlags, duration},
};
use kops_cluster::Located;
use kops_model::version::Version;
use tokio::process::Command;

use crate::subprocess::{self, Failure, Stdout};

const VERSION_TIMEOUT: Duration = Duration::from_secs(30);
/// The last line of a dry run that found nothing to do.
pub(crate) const NO_CHANGES: &str = "No changes need to be applied";

#[derive(Debug, Clone, Args)]
pub(crate) struct KopsFlags {
    /// The kOps that `reconcile` runs, and that creates servers on OpenStack and Hetzner
    #[arg(long, value_name = "PATH", default_value = "kops", value_hint = ValueHint::ExecutablePath)]
    #[arg(help_heading = "Running kOps")]
    kops_binary: PathBuf,
    /// The limit on one run of kOps or of --refill-command; 0 is no limit
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "1h", help_heading = "Running kOps")]
    pub(crate) kops_timeout: Duration,
    /// A shell command that creates the missing servers on OpenStack and Hetzner, in place of kOps
    #[arg(long, value_name = "COMMAND", value_parser = crate::flags::command, help_heading = "Running kOps")]
    pub(crate) refill_command: Option<String>,
}

/// What one `kops update cluster --yes` covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Update {
    /// All but the groups of workers and bastions.
    ControlPlane,
    Everything,
    /// Everything, and it deletes what only the old instances needed.
    Prune,
}

/// A kOps binary, and the cluster to run it on.
pub(crate) struct Kops {
    pub(crate) flags: KopsFlags,
    pub(crate) allows_downgrade: bool,
    /// The name and the store are always given, so that kOps cannot settle on another cluster than we did.
    cluster_arguments: Vec<OsString>,
    kubeconfig: Option<PathBuf>,
}

/// What `kops update cluster` would do.
pub(crate) struct DryRun {
    pub(crate) output: String,
    pub(crate) has_changes: bool,
}

fn describe(command: &str, failure: &Failure) -> String {
    let Failure { cause, last_line } = failure;
    format!("`kops {command}` failed ({cause}){}{last_line}", if last_line.is_empty() { "" } else { ": " })
}

impl Kops {
    /// `None` without a state store, which kOps needs.
    pub(crate) fn new(flags: &KopsFlags, cluster: &ClusterFlags, located: &Located) -> Option<Self> {
        let store = located.store.as_ref()?;
        let mut cluster_arguments =
            vec![format!("--name={}", located.name).into(), format!("--state={store}").into()];
        cluster_arguments.push("--create-kube-config=false".into());
        let config = |path: &std::path::Path| OsString::from_iter(["--config=".as_ref(), path.as_os_str()]);
        cluster_arguments.extend(cluster.settings_file().map(config));
        let kubeconfig = cluster.kubeconfig().map(PathBuf::from);
        Some(Self { flags: flags.clone(), allows_downgrade: false, cluster_arguments, kubeconfig })
    }

    /// Asks the binary for its version.
    pub(crate) async fn version(&self) -> Result<Version, Error> {
        let (unknown, binary) = (|message| Error::new(Exit::Unknown, message), &self.flags.kops_binary);
        let mut command = Command::new(binary);
        command.args(["version", "--short"]);
        let advice = "name kOps' binary with --kops-binary";
        let printed = subprocess::run("kops", command, VERSION_TIMEOUT, Stdout::Keep)
            .await
            .map_err(|failure| unknown(format!("{}; {advice}", describe("version --short", &failure))))?;
        let version = printed.split_whitespace().find_map(|word| word.parse().ok());
        version.ok_or_else(|| {
            unknown(format!("`{} version --short` printed no version; {advice}", binary.display()))
        })
    }

    pub(crate) async fn dry_run(&self) -> Result<DryRun, String> {
        let output = self.update(&[], Stdout::Keep).await?;
        Ok(DryRun { has_changes: !output.lines().any(|line| line == NO_CHANGES), output })
    }

    pub(crate) async fn apply(&self, update: Update) -> Result<(), String> {
        let arguments: &[&str] = match update {
            Update::ControlPlane => &["--instance-group-roles=control-plane,apiserver", "--yes"],
            Update::Everything => &["--yes"],
            Update::Prune => &["--prune", "--yes"],
        };
        self.update(arguments, Stdout::Log).await.map(drop)
    }

    async fn update(&self, arguments: &[&str], stdout: Stdout) -> Result<String, String> {
        let mut command = Command::new(&self.flags.kops_binary);
        command.args(["update", "cluster"]).args(&self.cluster_arguments);
        command.args(self.allows_downgrade.then_some("--allow-kops-downgrade"));
        // kOps has no such flag. It reads the kubeconfig to learn which version the control plane runs.
        command.args(arguments).envs(self.kubeconfig.iter().map(|path| ("KUBECONFIG", path)));
        let result = subprocess::run("kops", command, self.flags.kops_timeout, stdout).await;
        result.map_err(|failure| describe("update cluster", &failure))
    }
}

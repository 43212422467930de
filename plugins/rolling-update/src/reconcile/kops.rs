//! Runs the user's kOps, with a list of arguments and never through a shell.

use std::{ffi::OsString, time::Duration};

use kops_cli::{Error, Exit};
use kops_cluster::Located;
use kops_model::version::Version;
use tokio::process::Command;

use super::Flags;
use crate::subprocess::{self, Failure, Stdout};

const VERSION_TIMEOUT: Duration = Duration::from_secs(30);
/// The last line of a dry run that found nothing to do.
const NO_CHANGES: &str = "No changes need to be applied";

/// What one `kops update cluster --yes` covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Update {
    /// All but the groups of workers and bastions.
    ControlPlane,
    Everything,
    /// Everything, and it deletes what only the old instances needed.
    Prune,
}

/// A kOps binary, and the cluster to run it on.
pub(super) struct Kops<'a> {
    pub(super) version: Version,
    flags: &'a Flags,
    cluster: String,
    store: String,
}

/// What `kops update cluster` would do.
pub(super) struct DryRun {
    pub(super) output: String,
    pub(super) has_changes: bool,
}

fn describe(command: &str, failure: &Failure) -> String {
    let Failure { cause, last_line } = failure;
    format!("`kops {command}` failed ({cause}){}{last_line}", if last_line.is_empty() { "" } else { ": " })
}

impl<'a> Kops<'a> {
    /// Asks the binary for its version.
    pub(super) async fn find(flags: &'a Flags, located: &Located) -> Result<Self, Error> {
        let unknown = |message| Error::new(Exit::Unknown, message);
        let no_store = || unknown("kOps needs its state store: set KOPS_STATE_STORE, or pass --state".into());
        let store = located.store.clone().ok_or_else(no_store)?;
        let mut command = Command::new(&flags.kops_binary);
        command.args(["version", "--short"]);
        let advice = "name kOps' binary with --kops-binary";
        let printed = subprocess::run("kops", command, VERSION_TIMEOUT, Stdout::Keep)
            .await
            .map_err(|failure| unknown(format!("{}; {advice}", describe("version --short", &failure))))?;
        let version = printed.split_whitespace().find_map(|word| word.parse().ok()).ok_or_else(|| {
            unknown(format!("`{} version --short` printed no version; {advice}", flags.kops_binary.display()))
        })?;
        Ok(Self { version, flags, cluster: located.name.clone(), store })
    }

    pub(super) async fn dry_run(&self) -> Result<DryRun, String> {
        let output = self.run(&[], Stdout::Keep).await?;
        Ok(DryRun { has_changes: !output.lines().any(|line| line == NO_CHANGES), output })
    }

    pub(super) async fn apply(&self, update: Update) -> Result<(), String> {
        let arguments: &[&str] = match update {
            Update::ControlPlane => &["--instance-group-roles=control-plane,apiserver", "--yes"],
            Update::Everything => &["--yes"],
            Update::Prune => &["--prune", "--yes"],
        };
        self.run(arguments, Stdout::Log).await.map(drop)
    }

    /// Runs `kops update cluster`. The name and the store are always given, so that kOps cannot settle on
    /// another cluster than we did.
    async fn run(&self, arguments: &[&str], stdout: Stdout) -> Result<String, String> {
        let cluster_flags = &self.flags.roll.run.cluster;
        let mut command = Command::new(&self.flags.kops_binary);
        command.args(["update", "cluster"]);
        command.args([format!("--name={}", self.cluster), format!("--state={}", self.store)]);
        command.arg("--create-kube-config=false");
        if let Some(path) = cluster_flags.settings_file() {
            command.arg(OsString::from_iter(["--config=".as_ref(), path.as_os_str()]));
        }
        if self.flags.allow_kops_downgrade {
            command.arg("--allow-kops-downgrade");
        }
        // kOps has no such flag. It reads the kubeconfig to learn which version the control plane runs.
        command.args(arguments).envs(cluster_flags.kubeconfig().map(|path| ("KUBECONFIG", path)));
        let result = subprocess::run("kops", command, self.flags.kops_timeout, stdout).await;
        result.map_err(|failure| describe("update cluster", &failure))
    }
}

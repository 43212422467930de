//! Creates servers on the clouds where only kOps can: with `kops update cluster`, or with the user's command.

mod dry_run;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use kops_cluster::{Connection, Located};
use kops_model::{Fault, FaultKind, GroupName, spec::SpecDocuments};
use kops_provider::{Refiller, async_trait};
use tokio::sync::Mutex;

use crate::{
    hook::{self, Occasion},
    kops::{Kops, Update},
    roll::Job,
};

/// What refills the groups in `job`, if anything can.
pub(crate) fn refiller(job: &Job<'_>, located: &Arc<Located>) -> Option<Arc<dyn Refiller>> {
    let (flags, cluster) = (job.kops?, located.name.clone());
    Some(match flags.refill_command.clone() {
        Some(command) => {
            Arc::new(ByCommand { command, cluster, timeout: flags.kops_timeout, has_succeeded: false.into() })
        }
        None => Arc::new(ByKops {
            kops: Kops::new(flags, job.cluster, located)?,
            connection: Connection::new(located.clone()),
            cluster,
            checked_specs: Mutex::default(),
        }),
    })
}

/// kOps applies all that is pending, so its dry run must show nothing but missing servers.
struct ByKops {
    kops: Kops,
    connection: Connection,
    cluster: String,
    /// The specs for which the dry run has shown that.
    checked_specs: Mutex<Option<SpecDocuments>>,
}

impl ByKops {
    async fn stored_specs(&self) -> Result<SpecDocuments, Fault> {
        let Some(store) = self.connection.store().await? else { return Ok(SpecDocuments::default()) };
        Ok(store.specs_and_files(&self.cluster).await?.1.documents())
    }
}

#[async_trait(?Send)]
impl Refiller for ByKops {
    async fn check(&self) -> Result<(), String> {
        let specs = self.stored_specs().await.map_err(|fault| fault.to_string())?;
        let dry_run = self.kops.dry_run().await.map_err(|error| {
            format!("only kOps can create its servers, and {error}; mend that, or pass --kops-binary or --refill-command")
        })?;
        dry_run::require_only_missing_servers(&dry_run.output)?;
        // Specs that were edited since may be good for the refill that is due, but not for another deletion.
        self.checked_specs.lock().await.get_or_insert(specs);
        Ok(())
    }

    async fn prove(&self, _: &GroupName) -> Result<(), String> {
        Ok(())
    }

    async fn require_proof(&self) -> Result<(), Fault> {
        let stored = self.stored_specs().await?;
        let cause = match &*self.checked_specs.lock().await {
            Some(checked) if *checked == stored => return Ok(()),
            Some(_) => {
                "the specs have been edited, and kOps would apply that too; run `kops update cluster`, and then this again"
            }
            None => "kOps' dry run has not passed",
        };
        Err(Fault::new(FaultKind::Rejected, "rely on kOps for the replacement", cause))
    }

    async fn refill(&self, group: &GroupName) -> Result<(), Fault> {
        let refill = async {
            if self.require_proof().await.is_err() {
                self.check().await?;
            }
            self.kops.apply(Update::Everything).await
        };
        refill.await.map_err(|cause| left_short(group, &cause))
    }
}

/// A command has no dry run. So it is run once before the first deletion, when it has nothing to create.
struct ByCommand {
    command: String,
    cluster: String,
    timeout: Duration,
    has_succeeded: AtomicBool,
}

#[async_trait(?Send)]
impl Refiller for ByCommand {
    async fn check(&self) -> Result<(), String> {
        Ok(())
    }

    async fn prove(&self, group: &GroupName) -> Result<(), String> {
        let occasion = Occasion { hook: "refill-command", cluster: &self.cluster, group, replacement: None };
        let result = hook::run(&self.command, &occasion, self.timeout).await;
        self.has_succeeded.store(result.is_ok(), Relaxed);
        result.map_err(|cause| format!("--refill-command failed ({cause})"))
    }

    async fn require_proof(&self) -> Result<(), Fault> {
        let unproven =
            || Fault::new(FaultKind::Rejected, "rely on --refill-command", "it has not succeeded yet");
        self.has_succeeded.load(Relaxed).then_some(()).ok_or_else(unproven)
    }

    async fn refill(&self, group: &GroupName) -> Result<(), Fault> {
        self.prove(group).await.map_err(|cause| left_short(group, &cause))
    }
}

/// For the plan that `reconcile` shows before kOps has run. Each of its rolls has a refiller of its own.
pub(crate) struct Foreseen;

#[async_trait(?Send)]
impl Refiller for Foreseen {
    async fn check(&self) -> Result<(), String> {
        Ok(())
    }

    async fn prove(&self, _: &GroupName) -> Result<(), String> {
        Ok(())
    }

    async fn require_proof(&self) -> Result<(), Fault> {
        Err(Fault::new(FaultKind::Rejected, "replace a server", "kOps has not updated the cluster yet"))
    }

    async fn refill(&self, _: &GroupName) -> Result<(), Fault> {
        self.require_proof().await
    }
}

fn left_short(group: &GroupName, cause: &str) -> Fault {
    let cause = format!(
        "{cause}. The group is short of a server until this or `kops update cluster --yes` is run again"
    );
    Fault::new(FaultKind::Rejected, format!("refill {group}"), cause)
}

//! What every cloud must offer.

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use kops_model::{
    Fault, FaultKind, GroupName, InstanceId,
    cloud::{Capabilities, Fleet},
    snapshot::{Group, Instance},
};

use crate::{
    launches::{LaunchComparison, LaunchQuery},
    obstacles::{Depth, Findings, GroupWork},
    parts::{Diagnostics, LoadBalancers, Surges},
};

/// One cluster's machines in one cloud.
///
/// Every method returns within a deadline. A read may be stale, and may be retried inside the provider.
/// A write is never retried: after a failure the caller reads again and decides afresh. So each write
/// must be safe to ask for twice.
#[async_trait(?Send)]
pub trait Provider {
    /// How this cloud replaces machines.
    fn capabilities(&self) -> Capabilities;

    /// Reads the cluster's groups and their machines.
    async fn fleet(&self, reading: Reading<'_>) -> Result<Fleet, Fault>;

    /// Like [`Provider::fleet`], for a caller that only waits for the `awaited` groups. The machines of the
    /// others may be as the last reading had them, so nothing may be disrupted on this one.
    async fn poll_groups(
        &self,
        reading: Reading<'_>,
        _awaited: &BTreeSet<GroupName>,
    ) -> Result<Fleet, Fault> {
        self.fleet(reading).await
    }

    /// The instances that have all their etcd volumes attached.
    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault>;

    /// The user data that the group's next instance gets, if the cloud keeps any for the group.
    async fn user_data(&self, _group: &Group) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    /// How messages describe where [`Provider::user_data`] comes from.
    fn user_data_source(&self) -> UserDataSource {
        UserDataSource::default()
    }

    /// Finds the groups whose instances the cloud is replacing by itself, which a roll would race.
    async fn competing_updates(&self, _work: &[GroupWork<'_>], _depth: Depth) -> Findings {
        Findings::default()
    }

    /// Finds what in the cloud would stop `work` part of the way through, each with its remedy.
    async fn obstacles(&self, _work: &[GroupWork<'_>], _depth: Depth) -> Findings {
        Findings::default()
    }

    /// Compares the machine that each group would launch today with its outdated instances, and with its spec.
    async fn compare_launches(&self, _groups: &[LaunchQuery<'_>], _depth: Depth) -> LaunchComparison {
        LaunchComparison::default()
    }

    /// Fails if removing the instance would be denied. A cloud without dry runs cannot tell, and succeeds.
    async fn check_may_remove(&self, _id: &InstanceId) -> Result<(), Fault> {
        Ok(())
    }

    /// Makes the reads that removing an instance needs, and returns the write, which is not sent yet.
    /// The caller checks its lock in between. An instance that is already gone is no error.
    async fn prepare_removal<'a>(&'a self, removal: Removal<'a>) -> Result<PendingRemoval<'a>, Fault>;

    /// Launches instances until `group` has its desired size. It is called only where the capabilities
    /// say `Refill::OnRequest`, and may take minutes.
    async fn refill(&self, group: &Group) -> Result<(), Fault> {
        Err(unsupported(format!("refill {}", group.name())))
    }

    /// Present unless the capabilities say `Surge::Unsupported`.
    fn surges(&self) -> Option<&dyn Surges> {
        None
    }

    /// Present if any pool that the provider reports can have a load balancer.
    fn load_balancers(&self) -> Option<&dyn LoadBalancers> {
        None
    }

    /// Present if the cloud can say why an instance did not come up.
    fn diagnostics(&self) -> Option<&dyn Diagnostics> {
        None
    }
}

/// The fault of asking a provider for something that its cloud does not have.
pub fn unsupported(step: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Rejected, step, "this cloud does not offer it")
}

/// Where a cloud keeps the user data of a group's next instance, in that cloud's words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct UserDataSource {
    /// What holds the user data, to follow "it has no".
    pub noun: &'static str,
    /// What to do if reading it is denied.
    pub remedy_if_denied: &'static str,
}

impl Default for UserDataSource {
    fn default() -> Self {
        Self { noun: "user data", remedy_if_denied: "allow reading the group's user data" }
    }
}

/// How much a provider may reuse from its earlier readings, to save calls.
#[derive(Debug, Clone, Copy)]
pub enum Reading<'a> {
    /// Nothing.
    Fresh,
    /// What rarely changes, such as the version of a template.
    Repeated,
    /// Also the details that cost a call for each group, except for the `watched` groups.
    Poll {
        /// The groups that are being rolled.
        watched: &'a BTreeSet<GroupName>,
        /// The instances that the caller has marked for a surge. They must not be left out just because
        /// a stale list does not show the mark yet.
        marked: &'a BTreeSet<InstanceId>,
    },
}

/// An instance to take out of the cluster for good.
///
/// Afterwards its group must come back to its desired size, by itself or through [`Provider::refill`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Removal<'a> {
    /// The group, from the reading that the decision was made on.
    pub group: &'a Group,
    /// The instance, from the same reading.
    pub instance: &'a Instance,
    /// Its replacement was launched by [`Surges::start`], though the reading may not show that yet. A provider
    /// that would shrink a pool for this must first look whether that replacement still exists.
    pub surged: bool,
    /// It is a cleanly drained worker, so the cloud may run its own shutdown steps first. Any other
    /// instance must stop at once, since it may still hold pods or etcd's volumes.
    pub graceful: bool,
}

impl<'a> Removal<'a> {
    /// The removal of an instance that had no surge, and must stop at once.
    pub fn new(group: &'a Group, instance: &'a Instance) -> Self {
        Self { group, instance, surged: false, graceful: false }
    }
}

/// A removal that is sent when it is awaited. It may succeed with a warning for the operator.
pub type PendingRemoval<'a> = LocalBoxFuture<'a, Result<Option<String>, Fault>>;

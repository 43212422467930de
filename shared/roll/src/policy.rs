//! What the user asked for.

use std::{collections::BTreeSet, time::Duration};

use kops_model::{GroupName, NodeName, Role, spec::RollingUpdate};

use crate::blocker::{Kind, ReleasedKind};

/// Which instances to replace.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Only these groups, unless empty.
    pub groups: BTreeSet<GroupName>,
    /// Only groups of these roles, unless empty.
    pub roles: BTreeSet<Role>,
    /// Exactly these instances, by id or Node name, unless empty.
    pub instances: BTreeSet<String>,
    /// Select nothing but `instances`, even if that is empty. The roll still waits for each selected group.
    pub exact: bool,
    /// Up-to-date instances too.
    pub force: bool,
    /// Give up an unfinished roll: remove its marks, and terminate only those of its detached instances
    /// that their groups can spare.
    pub abort: bool,
}

/// How a [`Selection`] picks instances within its groups.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Those that need an update.
    Outdated,
    /// Also every other instance that existed when the forced roll began.
    Forced,
    /// Only those that are named.
    Named,
    /// Only those that an unfinished roll has left half replaced.
    Abort,
    /// The new instances of an unfinished roll, to take them out of service.
    Rollback,
}

impl Selection {
    pub(crate) fn names_instances(&self) -> bool {
        self.exact || !self.instances.is_empty()
    }

    pub(crate) fn mode(&self) -> Mode {
        if self.abort {
            Mode::Abort
        } else if self.names_instances() {
            Mode::Named
        } else if self.force {
            Mode::Forced
        } else {
            Mode::Outdated
        }
    }
}

/// What must be true of the workloads that a drain moved before the next drain begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkloadWait {
    /// Nothing, except that critical ones are ready again.
    None,
    /// Their new pods have a Node, and do not fail on new nodes.
    Scheduled,
    /// Their new pods are ready.
    Ready,
}

/// The pod that this process runs in.
#[derive(Debug, Clone)]
pub struct OwnPod {
    /// The Node that it runs on, which is drained last.
    pub node: NodeName,
    /// `metadata.uid`.
    pub uid: String,
}

/// The settings of one run.
#[derive(Debug, Clone)]
pub struct Policy {
    /// Which instances to replace.
    pub selection: Selection,
    /// Use the cloud alone: no lock, no drain and no Kubernetes checks.
    pub cloud_only: bool,
    /// Ask after each instance.
    pub interactive: bool,
    /// Settings that win over the specs'.
    pub overrides: RollingUpdate,
    /// How many worker groups roll together.
    pub max_parallel_groups: usize,
    /// `--max-draining`: how many nodes evict pods at once across the cluster. Unset, the largest group's own limit.
    pub max_draining: Option<usize>,
    /// The pause after a control-plane instance is terminated.
    pub control_plane_interval: Option<Duration>,
    /// The pause after a worker or API server instance is detached or terminated.
    pub node_interval: Option<Duration>,
    /// The pause after a bastion is detached or terminated.
    pub bastion_interval: Option<Duration>,
    /// How long a node must be healthy without a break before it counts.
    pub min_ready: Duration,
    /// The pause between a node's last pod leaving and its termination.
    pub post_drain_delay: Duration,
    /// The limit on one node's evictions. `None` is no limit.
    pub drain_timeout: Option<Duration>,
    /// The limit on any other wait.
    pub validation_timeout: Duration,
    /// How long a drained node's volumes get to detach.
    pub volume_timeout: Duration,
    /// How long a kubelet must be silent before its node is dead.
    pub dead_after: Duration,
    /// The limit on the whole run.
    pub timeout: Option<Duration>,
    /// Stop when a node cannot be drained, in place of terminating it anyway.
    pub fail_on_drain_error: bool,
    /// Stop when a wait for health runs out, in place of going on.
    pub fail_on_validate_error: bool,
    /// What to wait for after moving a workload.
    pub wait_for_workloads: WorkloadWait,
    /// Blockers that do not stop the run from starting.
    pub ignored: BTreeSet<ReleasedKind>,
    /// Whether there is a hook to run before each drain.
    pub before_drain: bool,
    /// Whether there is a hook to run after each replacement.
    pub after_replace: bool,
    /// Set when running inside the cluster.
    pub own_pod: Option<OwnPod>,
    /// What the lock calls this run. No two runs may share it.
    pub holder: String,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            selection: Selection::default(),
            cloud_only: false,
            interactive: false,
            overrides: RollingUpdate::default(),
            max_parallel_groups: 1,
            max_draining: None,
            control_plane_interval: None,
            node_interval: None,
            bastion_interval: None,
            min_ready: Duration::from_secs(10),
            post_drain_delay: Duration::from_secs(5),
            drain_timeout: Some(Duration::from_mins(15)),
            validation_timeout: Duration::from_mins(15),
            volume_timeout: Duration::from_mins(2),
            dead_after: Duration::from_mins(5),
            timeout: None,
            fail_on_drain_error: true,
            fail_on_validate_error: true,
            wait_for_workloads: WorkloadWait::Scheduled,
            ignored: BTreeSet::new(),
            before_drain: false,
            after_replace: false,
            own_pod: None,
            holder: String::new(),
        }
    }
}

impl Policy {
    pub(crate) fn is_abort(&self) -> bool {
        self.selection.mode() == Mode::Abort
    }

    pub(crate) fn interval(&self, role: Role) -> Option<Duration> {
        match role {
            Role::Bastion => self.bastion_interval,
            Role::ControlPlane => self.control_plane_interval,
            _ => self.node_interval,
        }
    }

    pub(crate) fn ignores(&self, kind: Kind) -> bool {
        self.ignored.iter().any(|ignored| Kind::from(*ignored) == kind)
    }

    /// How long requests may keep failing, or the API stay away. A short `--validation-timeout` is about
    /// health, and should not make one dropped connection fatal.
    pub(crate) fn outage_timeout(&self) -> Duration {
        self.validation_timeout.max(Duration::from_mins(1))
    }
}

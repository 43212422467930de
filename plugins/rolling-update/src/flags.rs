//! The command line, and the policy that it stands for.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{ArgAction, Args, ValueHint};
use jiff::Timestamp;
use kops_cli::{
    Complete,
    flags::{ClusterFlags, WaitFlags, boolean, duration},
    output::Format,
};
use kops_model::{
    Role,
    duration::parse_with_days,
    spec::{Amount, RollingUpdate},
};
use kops_roll::{Policy, Selection, steering::Steering};

use crate::{console::Hooks, kops::KopsFlags, roll::Job, until};

#[derive(Debug, Args)]
pub(crate) struct RollFlags {
    /// Replace up-to-date instances too
    #[arg(long, help_heading = "What to replace")]
    force: bool,
    /// Only these groups; repeatable, or a comma list
    #[arg(
        long,
        visible_alias = "ig",
        alias = "instance-groups",
        value_name = "GROUP",
        value_delimiter = ','
    )]
    #[arg(help_heading = "What to replace", add = Complete::Groups)]
    instance_group: Vec<String>,
    /// Only groups with these roles: control-plane, apiserver, node, bastion
    #[arg(long, visible_alias = "role", aliases = ["roles", "instance-group-role"], value_name = "ROLE", value_delimiter = ',')]
    #[arg(help_heading = "What to replace")]
    #[arg(add = Complete::Words(&["apiserver", "bastion", "control-plane", "node"]))]
    instance_group_roles: Vec<Role>,
    /// Exactly these machines, outdated or not; repeatable, or a comma list
    #[arg(long, value_name = "ID|NODE", value_delimiter = ',', help_heading = "What to replace")]
    #[arg(add = Complete::Nodes)]
    instance: Vec<String>,
    /// Also replace instances that were launched longer ago than this, such as 30d
    #[arg(long, value_name = "AGE", value_parser = parse_with_days, help_heading = "What to replace")]
    #[arg(conflicts_with_all = ["force", "instance"])]
    older_than: Option<Duration>,
    /// Begin no more than N instances, and leave the rest to the next run
    #[arg(long, value_name = "N", help_heading = "What to replace")]
    limit: Option<NonZeroUsize>,
    /// Begin no instance that cannot finish by then: 2h, 04:30Z or 2026-01-02T04:30:00+01:00
    #[arg(long, value_name = "TIME|DURATION", value_parser = until::parse, help_heading = "What to replace")]
    until: Option<Timestamp>,
    /// Keep drained instances until their group has been healthy for this long; 0 ends an earlier soak
    #[arg(long, value_name = "DURATION", value_parser = parse_with_days, help_heading = "A way back")]
    soak: Option<Duration>,
    /// A shell command to run after each group's first drain and during its soak; if it fails, the roll stops
    #[arg(long, value_name = "COMMAND", value_parser = command, help_heading = "A way back")]
    check: Option<String>,
    /// If the roll fails, move the pods back to the old nodes that are left
    #[arg(long, conflicts_with = "cloudonly", help_heading = "A way back")]
    rollback_on_failure: bool,
    /// How many worker groups roll together, after the control plane
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Pace")]
    max_parallel_groups: NonZeroUsize,
    /// How many nodes evict at once across the cluster [default: the largest group's own limit]
    #[arg(long, value_name = "N", help_heading = "Pace")]
    max_draining: Option<NonZeroUsize>,
    /// Extra instances per group, in place of the specs' maxSurge
    #[arg(long, value_name = "N|N%", help_heading = "Pace")]
    max_surge: Option<Amount>,
    /// Missing nodes per group, in place of the specs' maxUnavailable
    #[arg(long, value_name = "N|N%", help_heading = "Pace")]
    max_unavailable: Option<Amount>,
    /// Ask after each instance
    #[arg(short, long, help_heading = "Pace")]
    interactive: bool,
    /// Pause after terminating a control-plane instance
    #[arg(long, alias = "master-interval", value_name = "DURATION", value_parser = duration, help_heading = "Pace")]
    control_plane_interval: Option<Duration>,
    /// Pause after detaching or terminating a worker or API server instance
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Pace")]
    node_interval: Option<Duration>,
    /// Pause after detaching or terminating a bastion
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Pace")]
    bastion_interval: Option<Duration>,
    /// For a dead API: terminate without the lock, a drain or any Kubernetes check
    #[arg(long, help_heading = "Overrides")]
    cloudonly: bool,
    /// Write a Markdown report of the run to this file, also if it fails
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Report")]
    summary: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) run: RunFlags,
}

/// An empty command would always succeed, as when a script's variable is not set.
pub(crate) fn command(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("the command is empty") } else { Ok(text.into()) }
}

#[derive(Debug, Args)]
pub(crate) struct RollbackFlags {
    /// Make the changes. Without it, only the plan is shown
    #[arg(short, long)]
    yes: bool,
    /// The form of the plan. With --yes, json is one event a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// How far below its size a group may be left, in place of the specs' maxUnavailable
    #[arg(long, value_name = "N|N%")]
    max_unavailable: Option<Amount>,
    /// How long an old node must be healthy before the new ones leave the load balancers of Services
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "10s", help_heading = "Waits")]
    min_ready: Duration,
    /// The limit on one node's evictions; 0 is no limit
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "15m", help_heading = "Waits")]
    drain_timeout: Duration,
    /// The limit on each wait for health
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "15m", help_heading = "Waits")]
    validation_timeout: Duration,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

impl RollbackFlags {
    pub(crate) fn job(&self) -> Job<'_> {
        let mut steering = Steering::default();
        steering.rollback = true;
        let policy = Policy {
            overrides: RollingUpdate { max_unavailable: self.max_unavailable, ..RollingUpdate::default() },
            min_ready: self.min_ready,
            drain_timeout: Some(self.drain_timeout).filter(|limit| !limit.is_zero()),
            validation_timeout: self.validation_timeout,
            own_pod: kops_cli::own_pod(),
            holder: kops_cli::name_of_this_run(),
            ..Policy::default()
        };
        Job {
            cluster: &self.cluster,
            yes: self.yes,
            output: self.output,
            exit_code: false,
            ignored: &[],
            hooks: Hooks::default(),
            kops: None,
            summary: None,
            policy,
            steering,
        }
    }
}

/// The flags that a roll and an abort share.
#[derive(Debug, Args)]
pub(crate) struct RunFlags {
    /// Make the changes. Without it, only the plan is shown
    #[arg(short, long)]
    yes: bool,
    /// The form of the plan. With --yes, json is one event a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Exit 1 if the plan has work to do
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    waits: WaitFlags,
    /// A shell command to run before each drain; if it fails, the roll stops
    #[arg(long, value_name = "COMMAND", help_heading = "Hooks")]
    before_drain: Option<String>,
    /// A shell command to run after each replacement; if it fails, the roll stops
    #[arg(long, value_name = "COMMAND", help_heading = "Hooks")]
    after_replace: Option<String>,
    /// The limit on one run of a hook; 0 is no limit
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5m", help_heading = "Hooks")]
    hook_timeout: Duration,
    /// With =false, terminate a node that could not be drained
    #[arg(long, value_name = "BOOL", value_parser = boolean, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true", help_heading = "Overrides")]
    fail_on_drain_error: bool,
    /// With =false, go on after a wait for health runs out. etcd is always awaited
    #[arg(long, value_name = "BOOL", value_parser = boolean, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true", help_heading = "Overrides")]
    fail_on_validate_error: bool,
    #[command(flatten)]
    pub(crate) kops: KopsFlags,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

impl RollFlags {
    pub(crate) fn job(&self) -> Job<'_> {
        let mut job = self.run.job(self.policy());
        (job.hooks.check, job.summary) = (self.check.as_deref(), self.summary.as_deref());
        job.steering.soak = self.soak;
        job.steering.check = self.check.is_some();
        job.steering.rollback_on_failure = self.rollback_on_failure;
        job.steering.limit = self.limit.map(NonZeroUsize::get);
        job.steering.until = self.until;
        job.steering.older_than = self.older_than;
        job
    }

    fn policy(&self) -> Policy {
        Policy {
            selection: Selection {
                groups: self.instance_group.iter().map(|name| name.as_str().into()).collect(),
                roles: self.instance_group_roles.iter().copied().collect(),
                instances: self.instance.iter().cloned().collect(),
                force: self.force,
                ..Selection::default()
            },
            cloud_only: self.cloudonly,
            interactive: self.interactive,
            overrides: RollingUpdate {
                max_surge: self.max_surge,
                max_unavailable: self.max_unavailable,
                drain_and_terminate: None,
            },
            max_parallel_groups: self.max_parallel_groups.get(),
            max_draining: self.max_draining.map(NonZeroUsize::get),
            control_plane_interval: self.control_plane_interval,
            node_interval: self.node_interval,
            bastion_interval: self.bastion_interval,
            ..self.run.policy()
        }
    }
}

impl RunFlags {
    pub(crate) fn abort_job(&self) -> Job<'_> {
        self.job(Policy { selection: Selection { abort: true, ..Selection::default() }, ..self.policy() })
    }

    fn job(&self, policy: Policy) -> Job<'_> {
        Job {
            cluster: &self.cluster,
            yes: self.yes,
            output: self.output,
            exit_code: self.exit_code,
            ignored: self.waits.ignored_blockers(),
            hooks: Hooks {
                before_drain: self.before_drain.as_deref(),
                after_replace: self.after_replace.as_deref(),
                check: None,
                timeout: self.hook_timeout,
            },
            kops: Some(&self.kops),
            summary: None,
            policy,
            steering: Steering::default(),
        }
    }

    fn policy(&self) -> Policy {
        Policy {
            fail_on_drain_error: self.fail_on_drain_error,
            fail_on_validate_error: self.fail_on_validate_error,
            before_drain: self.before_drain.is_some(),
            after_replace: self.after_replace.is_some(),
            ..self.waits.policy()
        }
    }
}

//! The command line, and the policy that it stands for.

use std::{num::NonZeroUsize, time::Duration};

use clap::{ArgAction, Args};
use kops_cli::{
    Complete,
    flags::{ClusterFlags, WaitFlags, boolean, duration},
    output::Format,
};
use kops_model::{
    Role,
    spec::{Amount, RollingUpdate},
};
use kops_roll::{Policy, Selection};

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
    #[command(flatten)]
    pub(crate) run: RunFlags,
}

/// The flags that a roll and an abort share.
#[derive(Debug, Args)]
pub(crate) struct RunFlags {
    /// Make the changes. Without it, only the plan is shown
    #[arg(short, long)]
    pub(crate) yes: bool,
    /// The form of the plan. With --yes, json is one event a line
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub(crate) output: Format,
    /// Exit 1 if the plan has work to do
    #[arg(long)]
    pub(crate) exit_code: bool,
    #[command(flatten)]
    pub(crate) waits: WaitFlags,
    /// A shell command to run before each drain; if it fails, the roll stops
    #[arg(long, value_name = "COMMAND", help_heading = "Hooks")]
    pub(crate) before_drain: Option<String>,
    /// A shell command to run after each replacement; if it fails, the roll stops
    #[arg(long, value_name = "COMMAND", help_heading = "Hooks")]
    pub(crate) after_replace: Option<String>,
    /// The limit on one run of a hook; 0 is no limit
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5m", help_heading = "Hooks")]
    pub(crate) hook_timeout: Duration,
    /// With =false, terminate a node that could not be drained
    #[arg(long, value_name = "BOOL", value_parser = boolean, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true", help_heading = "Overrides")]
    fail_on_drain_error: bool,
    /// With =false, go on after a wait for health runs out. etcd is always awaited
    #[arg(long, value_name = "BOOL", value_parser = boolean, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true", help_heading = "Overrides")]
    fail_on_validate_error: bool,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

impl RollFlags {
    pub(crate) fn policy(&self) -> Policy {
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
    pub(crate) fn abort_policy(&self) -> Policy {
        Policy { selection: Selection { abort: true, ..Selection::default() }, ..self.policy() }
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

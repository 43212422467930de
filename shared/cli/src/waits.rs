//! The flags of every command that replaces nodes.

use std::time::Duration;

use clap::{
    Args, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use kops_model::{duration::parse as duration, variable};
use kops_roll::{OwnPod, Policy, WorkloadWait, blocker::Kind};

/// kOps looks at the cluster this often while it counts passes.
const VALIDATION_PERIOD: Duration = Duration::from_secs(10);

/// What a roll waits for, and for how long.
#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct WaitFlags {
    /// How long a new node must stay healthy before it counts [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Waits")]
    min_ready: Option<Duration>,
    /// kOps' way to set --min-ready: (N-1) x 10s
    #[arg(long, value_name = "N", conflicts_with = "min_ready", help_heading = "Waits")]
    validate_count: Option<u16>,
    /// Pause between a node's last pod leaving and its termination
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5s", help_heading = "Waits")]
    post_drain_delay: Duration,
    /// How far the workloads that one drain moved must have come before the next begins
    #[arg(long, value_name = "STATE", default_value = "scheduled", help_heading = "Waits")]
    wait_for_workloads: Workloads,
    /// The limit on one node's evictions; 0 is no limit
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "15m", help_heading = "Waits")]
    drain_timeout: Duration,
    /// The limit on each wait for health
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "15m", help_heading = "Waits")]
    validation_timeout: Duration,
    /// How long a drained node's volumes get to detach, before it is terminated all the same
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "2m", help_heading = "Waits")]
    volume_timeout: Duration,
    /// How long a kubelet must be silent before its pods are no longer awaited
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5m", help_heading = "Waits")]
    dead_after: Duration,
    /// The limit on the whole run
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Waits")]
    timeout: Option<Duration>,
    /// Start despite this kind of blocker; repeatable, or a comma list
    #[arg(long, value_name = "KIND", value_delimiter = ',', help_heading = "Overrides")]
    #[arg(value_parser = PossibleValuesParser::new(Kind::IGNORABLE.iter().map(|kind| kind.name())).try_map(|kind| kind.parse::<Kind>()))]
    ignore_blocker: Vec<Kind>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Workloads {
    /// Only critical ones are awaited
    None,
    /// Their new pods have a node and do not fail there; after a group's first drain, they are ready
    Scheduled,
    /// Their new pods are ready; they are also evicted one at a time
    Ready,
}

impl WaitFlags {
    /// The values of `--ignore-blocker`, for [`kops_roll::Plan::ignore_blockers`]. A [`Policy`] can hold
    /// only the kinds of the first release.
    pub fn ignored_blockers(&self) -> &[Kind] {
        &self.ignore_blocker
    }

    /// The default policy with these waits, under a name of this run's own.
    pub fn policy(&self) -> Policy {
        let defaults = Policy::default();
        let counted = self.validate_count.map(|count| VALIDATION_PERIOD * u32::from(count.saturating_sub(1)));
        Policy {
            min_ready: self.min_ready.or(counted).unwrap_or(defaults.min_ready),
            post_drain_delay: self.post_drain_delay,
            drain_timeout: if self.drain_timeout.is_zero() { None } else { Some(self.drain_timeout) },
            validation_timeout: self.validation_timeout,
            volume_timeout: self.volume_timeout,
            dead_after: self.dead_after,
            timeout: self.timeout.filter(|limit| !limit.is_zero()),
            wait_for_workloads: match self.wait_for_workloads {
                Workloads::None => WorkloadWait::None,
                Workloads::Scheduled => WorkloadWait::Scheduled,
                Workloads::Ready => WorkloadWait::Ready,
            },
            ignored: self.ignore_blocker.iter().filter_map(|kind| kind.name().parse().ok()).collect(),
            own_pod: own_pod(),
            holder: name_of_this_run(),
            ..defaults
        }
    }
}

/// What the lock and a request call this process.
pub fn name_of_this_run() -> String {
    let user = variable::text("USER")
        .or_else(|| variable::text("USERNAME"))
        .map(|user| user + "@")
        .unwrap_or_default();
    let host = gethostname::gethostname();
    // Containers repeat host names and process ids, so those alone could name two runs.
    format!("{user}{} (pid {}, run {:08x})", host.to_string_lossy(), std::process::id(), fastrand::u32(..))
}

/// The pod that this process runs in, if its Job has said so.
pub fn own_pod() -> Option<OwnPod> {
    Some(OwnPod {
        node: variable::text("KOPS_ROLL_NODE_NAME")?.into(),
        uid: variable::text("KOPS_ROLL_POD_UID")?,
    })
}

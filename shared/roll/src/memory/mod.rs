//! What a run remembers between readings: its own writes, which a stale reading may not show yet, and
//! how long things have been as they are. Losing it only lengthens waits: the baseline and the owed
//! hooks, which a rerun needs, are also kept in the Lease.

mod drains;
mod health;
mod observe;
mod targets;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kops_model::{GroupName, InstanceId, NodeName, fleet::Balancer};
use tokio::time::Instant;

pub(crate) use self::{
    drains::{Drain, GivenUp, Trial},
    targets::{Registration, TargetPhase},
};
use crate::{
    Plan,
    critical::CriticalWorkloads,
    event::Subject,
    new_nodes::{Excuses, NewNodes},
    record::HealthyTargets,
    workloads::Workloads,
};

/// A run's memory. It starts empty, also when the run continues an earlier one.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    /// The groups that have begun.
    pub(crate) groups: BTreeMap<GroupName, GroupMemory>,
    pub(crate) health: BTreeMap<InstanceId, Health>,
    /// The instances whose Node is Ready and has a taint that keeps the group's pods off it.
    pub(crate) tainted: BTreeSet<InstanceId>,
    /// Since when each etcd member has served, whatever else ails its node.
    pub(crate) serving: BTreeMap<InstanceId, Instant>,
    /// Since when each silent Node's Lease has had this renewal time.
    silent: BTreeMap<InstanceId, (Instant, Option<String>)>,
    /// Nodes that have had their taint or their shield against scale-down, or could not get it.
    pub(crate) marked: BTreeSet<NodeName>,
    /// Instances that have the detach tag.
    pub(crate) tagged: BTreeSet<InstanceId>,
    /// When we first asked to detach each instance, whatever the answer.
    pub(crate) detaching: BTreeMap<InstanceId, Instant>,
    pub(crate) detached: BTreeSet<InstanceId>,
    /// Instances whose `--before-drain` hook has run.
    pub(crate) hooked: BTreeSet<InstanceId>,
    pub(crate) drains: BTreeMap<InstanceId, Drain>,
    /// Instances that we asked to terminate, whatever the answer.
    pub(crate) ending: BTreeSet<InstanceId>,
    pub(crate) ended: BTreeSet<InstanceId>,
    /// Selected instances that went away by themselves.
    pub(crate) vanished: BTreeSet<InstanceId>,
    pub(crate) workloads: Workloads,
    pub(crate) new_nodes: NewNodes,
    pub(crate) critical: CriticalWorkloads,
    pub(crate) trials: BTreeMap<GroupName, Trial>,
    pub(crate) excuses: Excuses,
    /// By load balancer, as in the baseline.
    pub(crate) healthy_targets: BTreeMap<String, HealthyTargets>,
    /// The place of each selected instance in each load balancer of its group.
    pub(crate) registrations: BTreeMap<(InstanceId, Balancer), Registration>,
    /// The load balancers that we may not read, which `--fail-on-drain-error=false` lets us do without.
    pub(crate) denied_balancers: BTreeSet<Balancer>,
    /// Registering a target was refused, so detached instances stay out of their load balancers.
    pub(crate) cannot_register: bool,
    /// The instances whose `--after-replace` hook has yet to pass, from their cordon on.
    pub(crate) owed_hooks: Vec<Subject>,
    /// Those of them that an earlier run terminated. Their hooks come before anything else.
    pub(crate) overdue_hooks: Vec<Subject>,
    /// The operator answered "always".
    pub(crate) stop_asking: bool,
    /// A wait of the whole roll ran out, and `--fail-on-validate-error` is off.
    pub(crate) closing_waived: bool,
    /// When the run first read the cluster.
    pub(crate) began: Option<Instant>,
    observed: Option<Instant>,
    blind: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Health {
    Since(Instant),
    /// What is wrong, as a predicate: "has not joined".
    Ailing(String),
}

#[derive(Debug, Clone, Default)]
pub(crate) struct GroupMemory {
    pub(crate) finished: bool,
    /// The newcomers that are not ready yet, fixed at the first reading since the last removal in which
    /// the group was full. Nodes that an autoscaler adds later do not prolong the wait. `None` until then.
    pub(crate) awaited: Option<BTreeSet<InstanceId>>,
    /// Terminated instances whose replacement has not been reported.
    pub(crate) unreported: Vec<Subject>,
    /// The end of an `--*-interval`.
    pub(crate) paused_until: Option<Instant>,
    /// A wait ran out and `--fail-on-validate-error` is off, so one more instance may go.
    pub(crate) waived: bool,
}

impl Memory {
    /// Notes that the cluster could not be read.
    pub(crate) fn lose_sight(&mut self) {
        self.blind = true;
    }

    pub(crate) fn group(&mut self, name: &GroupName) -> &mut GroupMemory {
        self.groups.entry(name.clone()).or_default()
    }

    pub(crate) fn is_active(&self, name: &GroupName) -> bool {
        self.groups.get(name).is_some_and(|group| !group.finished)
    }

    pub(crate) fn is_finished(&self, name: &GroupName) -> bool {
        self.groups.get(name).is_some_and(|group| group.finished)
    }

    pub(crate) fn is_dead(&self, id: &InstanceId, plan: &Plan, now: Instant) -> bool {
        self.silent.get(id).is_some_and(|(since, _)| now >= *since + plan.policy.dead_after)
    }

    /// Notes that an instance has left its group, or is about to, so that a replacement is due.
    pub(crate) fn owe_replacement(&mut self, name: &GroupName, plan: &Plan, now: Instant) {
        let interval = plan.group(name).and_then(|group| plan.policy.interval(group.role));
        let group = self.group(name);
        group.awaited = None;
        group.paused_until = interval.map(|interval| now + interval);
    }

    /// Notes that our request has ended an instance.
    pub(crate) fn end(&mut self, subject: &Subject, plan: &Plan, now: Instant) {
        self.ended.insert(subject.instance.clone());
        // Only a warm instance is terminated without a drain, and nothing takes its place in service.
        if self.drains.remove(&subject.instance).is_some() {
            self.end_trial(&subject.group, &subject.instance);
            self.owe_replacement(&subject.group, plan, now);
            self.group(&subject.group).unreported.push(subject.clone());
        }
    }

    /// The next moment at which a margin or a pause ends, so that a decision may change with no news.
    pub(crate) fn next_alarm(&self, plan: &Plan, now: Instant) -> Option<Instant> {
        let margins = self.health.values().filter_map(|health| match health {
            Health::Since(since) => Some(*since + plan.policy.min_ready),
            Health::Ailing(_) => None,
        });
        let margins = margins.chain(self.new_nodes.alarms(plan.policy.min_ready));
        let drains = self.drains.values().flat_map(|drain| {
            let retries =
                drain.refusals.values().flat_map(|refusal| [true, false].map(|open| refusal.retry_at(open)));
            retries.chain(drain.emptied.map(|since| since + plan.policy.post_drain_delay))
        });
        let pauses = self.groups.values().filter_map(|group| group.paused_until);
        margins.chain(drains).chain(pauses).filter(|alarm| *alarm > now).min()
    }
}

/// The longest that the cloud is taken to need to show a write.
pub(crate) const CLOUD_LAG: Duration = Duration::from_secs(10);

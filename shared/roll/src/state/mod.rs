//! What a run remembers between readings: its own writes, which a stale reading may not show yet, and
//! how long things have been as they are.
//!
//! Losing this in a crash only makes the next run wait longer. What a rerun cannot do without is also
//! kept in the Lease, as a [`Record`](crate::Record).

mod drain;
mod group;
mod instance;
mod registration;
mod soak;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kops_model::{GroupName, InstanceId, cloud::Balancer};
use tokio::time::Instant;

pub(crate) use self::{
    drain::{Drain, GivenUp},
    group::{Checked, GroupState, Replacements, Trial},
    instance::{InstanceState, Phase, SurgePhase},
    registration::{Registration, RegistrationPhase},
    soak::Soak,
};
use crate::{
    event::Subject,
    plan::Plan,
    record::HealthyBackends,
    workloads::{CriticalWorkloads, EvictedWorkloads, NewNodes, UnreadyAllowance},
};

/// The longest that we expect the cloud to take before its readings show a write.
pub(crate) const CLOUD_LAG: Duration = Duration::from_secs(10);

/// The state of one run. It starts empty, also when the run continues an earlier one.
#[derive(Debug, Clone, Default)]
pub(crate) struct RollState {
    /// An instance without an entry has had nothing done to it.
    instances: BTreeMap<InstanceId, InstanceState>,
    /// The groups whose turn has come.
    pub(crate) groups: BTreeMap<GroupName, GroupState>,
    /// The health of each instance in the latest reading.
    pub(crate) health: BTreeMap<InstanceId, Health>,
    pub(crate) trials: BTreeMap<GroupName, Trial>,
    /// When each group's last refill ended, on a cloud that refills only on request.
    pub(crate) refills: BTreeMap<GroupName, Instant>,
    pub(crate) evicted: EvictedWorkloads,
    pub(crate) new_nodes: NewNodes,
    pub(crate) critical: CriticalWorkloads,
    pub(crate) allowance: UnreadyAllowance,
    pub(crate) balancers: Balancers,
    pub(crate) after_replace: AfterReplaceHooks,
    /// The user answered "always" at the prompt.
    pub(crate) stop_asking: bool,
    /// A wait that belongs to no group timed out with `--fail-on-validate-error=false`.
    pub(crate) skip_cluster_checks: bool,
    /// Absent until the cluster has been read.
    pub(crate) readings: Option<Readings>,
    /// An operator has paused the roll.
    pub(crate) is_paused: bool,
    /// Set once the run ends after what is in flight.
    pub(crate) ending: Option<Ending>,
    /// The longest that an instance has taken, from its first step until it was replaced or kept.
    pub(crate) slowest: Duration,
}

/// Why a run begins no further instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// An operator has asked for that. No soak is begun or finished either.
    Stop,
    /// `--limit` or `--until` is reached.
    Limit,
}

/// When the run has read the cluster.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Readings {
    pub(crate) first: Instant,
    pub(crate) latest: Instant,
    /// A read has failed since the latest reading.
    pub(crate) interrupted: bool,
}

/// One instance's health, and since when it has been so.
#[derive(Debug, Clone)]
pub(crate) struct Health {
    pub(crate) status: HealthStatus,
    /// Its Node has a taint that keeps the group's pods off it.
    pub(crate) has_blocking_taint: bool,
    /// Since when its etcd member has served, whatever else is wrong with the node.
    pub(crate) etcd_serving_since: Option<Instant>,
    /// Set while its Node's `Ready` condition is `Unknown`.
    pub(crate) silence: Option<Silence>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum HealthStatus {
    HealthySince(Instant),
    /// What is wrong, in words that can follow the instance's name: "has not joined".
    Unhealthy(String),
}

/// A kubelet that has stopped reporting.
#[derive(Debug, Clone)]
pub(crate) struct Silence {
    pub(crate) since: Instant,
    /// The renewal time of its Node's Lease. If that changes, the kubelet is alive after all.
    pub(crate) last_heartbeat: Option<String>,
}

/// What a run knows of the load balancers.
#[derive(Debug, Clone, Default)]
pub(crate) struct Balancers {
    /// How many backends each had healthy before the roll, by name.
    pub(crate) usually_healthy: BTreeMap<String, HealthyBackends>,
    /// Those that we may not read, and that `--fail-on-drain-error=false` lets us go on without.
    pub(crate) unreadable: BTreeSet<Balancer>,
    /// Registering was denied, so detached instances stay out of their load balancers.
    pub(crate) cannot_register: bool,
}

/// The instances whose `--after-replace` hook has not passed yet.
#[derive(Debug, Clone, Default)]
pub(crate) struct AfterReplaceHooks {
    /// All of them, from their cordon on.
    pub(crate) owed: Vec<Subject>,
    /// Those that an earlier run terminated. Their hooks run before anything else.
    pub(crate) overdue: Vec<Subject>,
}

impl Health {
    pub(crate) fn healthy_since(&self) -> Option<Instant> {
        match self.status {
            HealthStatus::HealthySince(since) => Some(since),
            HealthStatus::Unhealthy(_) => None,
        }
    }
}

impl RollState {
    pub(crate) fn instance(&self, id: &InstanceId) -> &InstanceState {
        static UNTOUCHED: InstanceState = InstanceState {
            phase: Phase::Waiting,
            surge: SurgePhase::None,
            surges_undone: 0,
            node_is_prepared: false,
            inherited_marks_removed: false,
            before_drain_hook_ran: false,
            registrations: BTreeMap::new(),
            has_begun: false,
            in_flight_since: None,
            was_kept: false,
            replacement: None,
        };
        self.instances.get(id).unwrap_or(&UNTOUCHED)
    }

    pub(crate) fn instance_mut(&mut self, id: &InstanceId) -> &mut InstanceState {
        self.instances.entry(id.clone()).or_default()
    }

    pub(crate) fn instances(&self) -> impl Iterator<Item = (&InstanceId, &InstanceState)> {
        self.instances.iter()
    }

    pub(crate) fn phase(&self, id: &InstanceId) -> &Phase {
        &self.instance(id).phase
    }

    pub(crate) fn surge(&self, id: &InstanceId) -> SurgePhase {
        self.instance(id).surge
    }

    pub(crate) fn drain(&self, id: &InstanceId) -> Option<&Drain> {
        self.phase(id).drain()
    }

    pub(crate) fn drain_mut(&mut self, id: &InstanceId) -> Option<&mut Drain> {
        self.instances.get_mut(id)?.phase.drain_mut()
    }

    /// The drains that are under way, in every group.
    pub(crate) fn drains(&self) -> impl Iterator<Item = (&InstanceId, &Drain)> {
        self.instances().filter_map(|(id, instance)| Some((id, instance.phase.drain()?)))
    }

    pub(crate) fn drains_mut(&mut self) -> impl Iterator<Item = &mut Drain> {
        self.instances.values_mut().filter_map(|instance| instance.phase.drain_mut())
    }

    pub(crate) fn registration(&self, id: &InstanceId, balancer: &Balancer) -> Registration {
        self.instance(id).registrations.get(balancer).cloned().unwrap_or_default()
    }

    pub(crate) fn set_registration(
        &mut self,
        id: &InstanceId,
        balancer: &Balancer,
        phase: RegistrationPhase,
    ) {
        self.registration_mut(id, balancer).phase = phase;
    }

    pub(crate) fn registration_mut(&mut self, id: &InstanceId, balancer: &Balancer) -> &mut Registration {
        self.instance_mut(id).registrations.entry(balancer.clone()).or_default()
    }

    pub(crate) fn is_healthy(&self, id: &InstanceId) -> bool {
        self.health.get(id).and_then(Health::healthy_since).is_some()
    }

    pub(crate) fn has_blocking_taint(&self, id: &InstanceId) -> bool {
        self.health.get(id).is_some_and(|health| health.has_blocking_taint)
    }

    pub(crate) fn etcd_serving_since(&self, id: &InstanceId) -> Option<Instant> {
        self.health.get(id)?.etcd_serving_since
    }

    /// The group's state. This begins the group if it has not begun.
    pub(crate) fn group_mut(&mut self, name: &GroupName) -> &mut GroupState {
        self.groups.entry(name.clone()).or_default()
    }

    /// Whether the group has begun and is not finished.
    pub(crate) fn is_rolling(&self, name: &GroupName) -> bool {
        self.groups.get(name).is_some_and(|group| !group.finished)
    }

    pub(crate) fn is_finished(&self, name: &GroupName) -> bool {
        self.groups.get(name).is_some_and(|group| group.finished)
    }

    /// Whether only the instances that have begun may go on.
    pub(crate) fn begins_nothing(&self) -> bool {
        self.is_paused || self.ending.is_some()
    }

    pub(crate) fn soak(&self, name: &GroupName) -> Option<&Soak> {
        self.groups.get(name)?.soak.as_ref()
    }

    pub(crate) fn soak_has_passed(&self, name: &GroupName) -> bool {
        self.soak(name).is_some_and(|soak| soak.has_passed)
    }

    /// Must come before the instance's first step, since a request whose reply is lost may take effect.
    pub(crate) fn record_beginning(&mut self, id: &InstanceId, now: Instant) {
        let instance = self.instance_mut(id);
        if !instance.has_begun {
            (instance.has_begun, instance.in_flight_since) = (true, Some(now));
        }
    }

    /// Notes that an instance is replaced or kept, for the pace of the roll.
    pub(crate) fn record_landing(&mut self, id: &InstanceId, now: Instant) {
        if let Some(since) = self.instance_mut(id).in_flight_since.take() {
            self.slowest = self.slowest.max(now - since);
        }
    }

    /// Keeps a drained instance for its group's soak, which then starts afresh.
    pub(crate) fn record_kept(&mut self, subject: &Subject, plan: &Plan, now: Instant) {
        let instance = self.instance_mut(&subject.instance);
        instance.phase.keep();
        instance.was_kept = true;
        self.record_landing(&subject.instance, now);
        self.end_trial(subject);
        self.expect_replacement(&subject.group, plan, now);
        let group = self.group_mut(&subject.group);
        (group.has_drained, group.soak) = (true, None);
    }

    pub(crate) fn record_failed_read(&mut self) {
        if let Some(readings) = &mut self.readings {
            readings.interrupted = true;
        }
    }

    /// Records that the group has lost a member through our doing, and starts its `--*-interval`.
    pub(crate) fn expect_replacement(&mut self, name: &GroupName, plan: &Plan, now: Instant) {
        let interval = plan.group(name).and_then(|group| plan.policy.interval(group.role));
        let group = self.group_mut(name);
        group.replacements = Replacements::Launching;
        group.paused_until = interval.map(|interval| now + interval);
    }

    pub(crate) fn record_termination(&mut self, subject: &Subject, plan: &Plan, now: Instant) {
        let before = std::mem::replace(&mut self.instance_mut(&subject.instance).phase, Phase::Terminated);
        self.refills.remove(&subject.group);
        // An instance without a drain was a warm one, and nothing takes its place in service.
        if let Some(drain) = before.drain() {
            self.end_trial(subject);
            self.expect_replacement(&subject.group, plan, now);
            let group = self.group_mut(&subject.group);
            group.awaiting_replacement.push(subject.clone());
            // An instance that never joined, or that a rollback has emptied, has moved no pod to a new node.
            group.has_drained |= drain.had_node && !plan.record.rejects(&subject.instance);
        }
    }

    /// Ends the trial that kept `terminated`. If none of its workloads landed on the group's new nodes,
    /// those are still untested, and the next drain is a trial too.
    fn end_trial(&mut self, terminated: &Subject) {
        let Some(trial) = self.trials.get_mut(&terminated.group) else { return };
        if trial.instance.as_ref() == Some(&terminated.instance) {
            let passed = trial.workloads.iter().any(|it| self.new_nodes.is_ready_in(it, &terminated.group));
            *trial = Trial { passed, ..Trial::default() };
        }
    }

    /// The next moment at which a timer ends, so that a decision may change although the cluster has not.
    pub(crate) fn next_timer(&self, plan: &Plan, now: Instant) -> Option<Instant> {
        let policy = &plan.policy;
        let healthy_since = self.health.values().filter_map(Health::healthy_since);
        let mut timers: Vec<_> = healthy_since.map(|since| since + policy.min_ready).collect();
        timers.extend(self.new_nodes.ready_deadlines(policy.min_ready));
        for (_, drain) in self.drains() {
            timers.extend(drain.refusals.values().flat_map(|it| [it.retry_at(true), it.retry_at(false)]));
            timers.extend(drain.empty_since.map(|since| since + policy.post_drain_delay));
        }
        timers.extend(self.groups.values().filter_map(|group| group.paused_until));
        timers.into_iter().filter(|timer| *timer > now).min()
    }
}

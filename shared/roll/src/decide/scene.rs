//! The questions that decisions ask of a reading and the memory together.

use std::{sync::Arc, time::Duration};

use kops_etcd::member;
use kops_model::{Group, Instance, Role, Snapshot, Standing, duration, pod::Pod};
use tokio::time::Instant;

use super::{Wait, WaitKind};
use crate::{Memory, Plan, blocker::Kind, event::Subject, memory::Health, new_nodes::Start};

/// The longest that a ready node is given to become healthy in its load balancers.
const BALANCER_PATIENCE: Duration = Duration::from_mins(5);

/// Why something may not happen yet: a kind of wait, and its message.
pub(crate) type Hold = (WaitKind, String);

#[derive(Clone, Copy)]
pub(crate) struct Scene<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) memory: &'a Memory,
    pub(crate) plan: &'a Plan,
    pub(crate) now: Instant,
}

impl<'a> Scene<'a> {
    pub(crate) fn is_target(&self, instance: &Instance) -> bool {
        self.plan.targets.contains(&instance.id)
    }

    /// The group's selected instances that are still there.
    pub(super) fn targets(self, group: &'a Group) -> impl Iterator<Item = &'a Instance> {
        group.instances.iter().filter(move |instance| {
            self.is_target(instance)
                && instance.standing != Standing::Leaving
                && !self.memory.ended.contains(&instance.id)
        })
    }

    /// Whether we have begun to drain or terminate it, however lively a stale reading shows it.
    pub(super) fn is_going(&self, instance: &Instance) -> bool {
        self.memory.drains.contains_key(&instance.id) || self.memory.ending.contains(&instance.id)
    }

    /// Whether it is detached, or tagged in order to be.
    pub(super) fn is_surging(&self, group: &Group, instance: &Instance) -> bool {
        let surges = || self.plan.group(group.name()).is_some_and(|plan| plan.limits.max_surge > 0);
        self.memory.detached.contains(&instance.id) || self.memory.tagged.contains(&instance.id) && surges()
    }

    /// The instances that make up the group's size, less any that we detached or terminated.
    pub(crate) fn staying(self, group: &'a Group) -> impl Iterator<Item = &'a Instance> {
        group.attached().filter(move |i| !self.is_surging(group, i) && !self.memory.ending.contains(&i.id))
    }

    pub(crate) fn pods_on(&self, instance: &'a Instance) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        let node = instance.node.as_ref().map(|node| &node.name);
        self.snapshot.pods().filter(move |pod| node.is_some() && pod.node.as_ref() == node)
    }

    pub(crate) fn is_healthy(&self, instance: &Instance) -> bool {
        matches!(self.memory.health.get(&instance.id), Some(Health::Since(_)))
    }

    /// Whether an old instance still does its job, so that giving it up is a loss.
    pub(super) fn is_working(&self, group: &Group, instance: &Instance) -> bool {
        instance.node.as_ref().is_some_and(|node| node.is_ready())
            && (group.role() != Role::ControlPlane || self.memory.serving.contains_key(&instance.id))
    }

    pub(crate) fn has_serving_member(&self, group: &Group) -> bool {
        group.instances.iter().any(|instance| {
            self.memory.serving.contains_key(&instance.id) && !self.memory.ending.contains(&instance.id)
        })
    }

    /// Whether an explicit interval stands in for every check, as it does with `--cloudonly`.
    pub(super) fn is_timed(&self, role: Role) -> bool {
        self.plan.policy.cloud_only && self.plan.policy.interval(role).is_some()
    }

    /// Why it has not yet been healthy for the margin. Otherwise, for how long it has been.
    fn steady_for(&self, group: &Group, instance: &Instance) -> Result<Duration, Hold> {
        let name = Subject::of(group, instance);
        let margin = self.plan.margin(group.role());
        match self.memory.health.get(&instance.id) {
            Some(Health::Since(since)) if self.now >= *since + margin => Ok(self.now - *since),
            Some(Health::Ailing(ailment)) => {
                let in_cloud = instance.standing == Standing::Starting
                    || self.snapshot.kube.is_none()
                    || group.role() == Role::Bastion;
                Err((
                    if in_cloud { WaitKind::Launch } else { WaitKind::Boot },
                    format!("{name}, which {ailment}"),
                ))
            }
            Some(Health::Since(_)) | None => {
                Err((WaitKind::Margin, format!("{name} to stay healthy for {}", duration::show(margin))))
            }
        }
    }

    /// Why an instance that stays cannot be relied on yet, or `None` if it can.
    pub(crate) fn why_unproven(&self, group: &Group, instance: &Instance) -> Option<Hold> {
        let steady = match self.steady_for(group, instance) {
            Ok(steady) => steady,
            Err(hold) => return Some(hold),
        };
        let policy = &self.plan.policy;
        if policy.cloud_only || steady >= BALANCER_PATIENCE.min(policy.validation_timeout / 2) {
            return None;
        }
        let lagging = self.balancer_that_rejects(group, instance)?;
        Some((WaitKind::LoadBalancer, format!("{} to be healthy in {lagging}", instance.id)))
    }

    /// Why the control plane cannot be relied on, leaving out the member of `except`.
    pub(super) fn control_plane_hold(&self, except: Option<&Group>) -> Option<Hold> {
        let policy = &self.plan.policy;
        let replacing_member = except.is_some_and(|group| group.role() == Role::ControlPlane);
        if !replacing_member && except.is_some() && (policy.cloud_only || policy.ignores(Kind::Etcd)) {
            return None;
        }
        // Replacing a member that is down costs etcd nothing, and `--cloudonly` is how to replace one
        // when several are.
        if policy.cloud_only && except.is_some_and(|own| self.is_known_to_be_down(own)) {
            return None;
        }
        let others =
            member::groups(self.snapshot).filter(|group| except.is_none_or(|own| own.name() != group.name()));
        for group in others {
            let mut hold = (WaitKind::Launch, "it has no instance".to_owned());
            let mut live = group
                .instances
                .iter()
                .filter(|i| i.standing != Standing::Leaving && !self.memory.ending.contains(&i.id));
            // `--cloudonly` is the way out of a dead control plane. Where not even the volumes can be seen,
            // nothing could show an old member to be well.
            let is_blind = policy.cloud_only && self.snapshot.etcd_volumes.is_none();
            let serves = live.any(|instance| {
                is_blind
                    && self.plan.known.contains(&instance.id)
                    && (self.is_target(instance) || !self.is_young(instance))
                    || self
                        .memory
                        .serving
                        .get(&instance.id)
                        .is_some_and(|since| self.now >= *since + self.plan.margin(group.role()))
                    || self.steady_for(group, instance).map_err(|why| hold = why).is_ok()
            });
            let retired = policy.cloud_only && group.target() == 0;
            if !serves && !retired {
                return Some((
                    WaitKind::ControlPlane,
                    format!("the etcd member of {}: {}", group.name(), hold.1),
                ));
            }
        }
        except.filter(|own| own.role() == Role::Node).and_then(|_| self.api_server_hold())
    }

    /// Whether the etcd member of `group` is down, for a run that sees only the cloud. Where its volumes
    /// cannot be seen either, it takes the operator's word, given with `--instance`.
    fn is_known_to_be_down(&self, group: &Group) -> bool {
        match self.snapshot.etcd_volumes {
            Some(_) => !self.has_serving_member(group),
            None => self.plan.policy.selection.instances.len() == 1,
        }
    }

    fn api_server_hold(&self) -> Option<Hold> {
        let servers = self.snapshot.instances().filter(|(group, _)| group.role() == Role::ApiServer);
        let mut joined = servers
            .filter(|(_, i)| i.standing == Standing::InService && i.node.is_some() && !self.is_going(i));
        let (_, why) = joined.find_map(|(group, instance)| self.steady_for(group, instance).err())?;
        Some((WaitKind::ControlPlane, format!("API server {why}")))
    }

    /// Whether it was launched too recently to be called never joined.
    pub(super) fn is_young(&self, instance: &Instance) -> bool {
        instance
            .launched
            .is_none_or(|at| duration::since(at, self.snapshot.taken) <= self.plan.policy.validation_timeout)
    }

    pub(super) fn workload_hold(&self) -> Option<Hold> {
        Some((WaitKind::Workload, self.memory.workloads.lag()?.to_owned()))
    }

    /// The workload that fails on new nodes. While there is one, no old node that still works is given up.
    pub(super) fn failure_hold(&self) -> Option<Hold> {
        let failure = self.memory.new_nodes.failure()?;
        Some((WaitKind::Workload, format!("a recovery, since {failure}")))
    }

    /// The workload of the group's trial that has landed on a new node and does not run there yet.
    pub(super) fn trial_hold(&self, group: &Group) -> Option<Hold> {
        let workloads = &self.memory.trials.get(group.name())?.workloads;
        let holds =
            workloads.iter().filter_map(|workload| match self.memory.new_nodes.start_of(workload)? {
                Start::NotReady(pod) => {
                    Some((WaitKind::Workload, format!("{workload} to be ready on a new node ({pod})")))
                }
                Start::JustReady => {
                    let margin = duration::show(self.plan.policy.min_ready);
                    Some((
                        WaitKind::Workload,
                        format!("the moved workloads to stay ready on a new node for {margin}"),
                    ))
                }
                Start::Proven => None,
            });
        holds.min()
    }

    /// A wait for health, of a group or of the whole roll.
    pub(super) fn wait(&self, group: Option<&Group>, (kind, message): Hold) -> Wait {
        let limit = self.plan.policy.validation_timeout + self.plan.margin(Role::ControlPlane);
        Wait {
            group: group.map(|group| group.name().clone()),
            instance: None,
            kind,
            message,
            limit: Some(limit),
        }
    }
}

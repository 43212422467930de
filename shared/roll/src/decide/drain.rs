//! One instance, from its cordon to its termination.

use std::time::Duration;

use kops_model::{
    Group, Instance, Role, Standing, Unseen,
    fleet::{Balancer, Target, TargetState},
};

use super::{Scene, Step, Wait, WaitKind, scene::Hold};
use crate::{
    event::Subject,
    memory::{Drain, GivenUp, TargetPhase},
    workloads::Placement,
};

/// How soon a deregistration that has not shown is repeated.
const DEREGISTER_AGAIN: Duration = Duration::from_secs(30);
/// AWS allows a deregistration delay of an hour at most.
const LONGEST_DEREGISTRATION: Duration = Duration::from_mins(65);

/// One drain in one reading.
pub(super) struct Draining<'a> {
    pub(super) scene: Scene<'a>,
    pub(super) group: &'a Group,
    pub(super) instance: &'a Instance,
    pub(super) drain: &'a Drain,
}

/// Where an instance is in one load balancer.
enum Presence {
    /// It gets new connections on these targets.
    Registered(Vec<Target>),
    /// It is deregistered, and its deregistration delay has not passed.
    Draining,
    /// There is no reading that we can trust.
    Unknown,
    Gone,
}

impl Draining<'_> {
    /// The drain's next step, or what it waits for. `shortage` is why its group cannot do without it after all.
    pub(super) fn step(&self, shortage: Option<&Hold>) -> Result<Step, Wait> {
        let (scene, policy) = (self.scene, &self.scene.plan.policy);
        if self.is_working() {
            self.unless_held(scene.failure_hold())?;
            self.unless_held(shortage.map(|(_, message)| (WaitKind::Boot, message.clone())))?;
        }
        if let Some(step) = self.deregistration()? {
            return Ok(step);
        }
        // A network load balancer goes on sending new connections to a draining target, so pods stay
        // until it has let go. The pods of a dead node serve nothing, and need to move.
        if self.is_alive() {
            self.wait_for_balancers()?;
        }
        if self.drain.first_pods.is_none() {
            return Err(self.wait((WaitKind::Margin, "the list of its pods".into()), None));
        }
        let pods = scene.awaited_pods(self.instance, self.drain);
        if !pods.is_empty() {
            return scene.evictions(self.group, self.instance, self.drain, &pods).map_err(
                |hold| match hold.0 {
                    WaitKind::Workload => self.health_wait(hold),
                    WaitKind::Turn => self.wait(hold, None),
                    _ => self.wait(hold, policy.drain_timeout),
                },
            );
        }
        self.wait_for_balancers()?;
        self.wait_for_the_node_to_settle()?;
        if self.is_working() && !self.drain.given_up.contains(&GivenUp::Workloads) {
            self.unless_held(self.reason_to_keep())?;
        }
        let member = self.group.role() == Role::ControlPlane;
        if member && !scene.is_timed(Role::ControlPlane) {
            self.unless_held(scene.control_plane_hold(Some(self.group)))?;
        }
        // A drain that another run began may have had no hook, or one that has been undone since.
        if policy.before_drain && !scene.memory.hooked.contains(&self.instance.id) {
            return Ok(Step::BeforeDrain(self.subject()));
        }
        // The pool runs its lifecycle hooks, which is right only for a worker that is drained and can
        // still finish them. A hook would keep any other running, and a member's etcd volumes attached.
        let pooled = self.group.pool.is_some()
            && self.instance.standing == Standing::InService
            && !scene.memory.detached.contains(&self.instance.id);
        let cleanly_drained = self.is_working() && self.drain.given_up.is_empty();
        Ok(Step::Terminate { subject: self.subject(), through_pool: pooled && cleanly_drained && !member })
    }

    fn subject(&self) -> Subject {
        Subject::of(self.group, self.instance)
    }

    fn is_alive(&self) -> bool {
        let scene = self.scene;
        self.instance.node.is_some() && !scene.memory.is_dead(&self.instance.id, scene.plan, scene.now)
    }

    /// Whether it would be of any use if we kept it.
    fn is_working(&self) -> bool {
        self.scene.is_working(self.group, self.instance)
    }

    fn wait(&self, (kind, message): Hold, limit: Option<Duration>) -> Wait {
        let (group, instance) = (Some(self.group.name().clone()), Some(self.instance.id.clone()));
        Wait { group, instance, kind, message, limit }
    }

    fn health_wait(&self, hold: Hold) -> Wait {
        Wait { instance: Some(self.instance.id.clone()), ..self.scene.wait(Some(self.group), hold) }
    }

    fn unless_held(&self, hold: Option<Hold>) -> Result<(), Wait> {
        hold.map_or(Ok(()), |hold| Err(self.health_wait(hold)))
    }

    /// The post-drain delay, and then the node's volumes.
    fn wait_for_the_node_to_settle(&self) -> Result<(), Wait> {
        let policy = &self.scene.plan.policy;
        let delay = if self.is_alive() { policy.post_drain_delay } else { Duration::ZERO };
        if self.drain.emptied.is_none_or(|since| self.scene.now < since + delay) {
            return Err(self.wait((WaitKind::Margin, "the post-drain delay".into()), None));
        }
        if let Some(volume) = self.instance.node.as_ref().and_then(|node| node.volumes.first())
            && self.is_alive()
            && !self.drain.given_up.contains(&GivenUp::Volumes)
        {
            let hold = (WaitKind::Volumes, format!("volume {volume} to detach"));
            return Err(self.wait(hold, Some(policy.volume_timeout)));
        }
        Ok(())
    }

    /// Why the workloads that left the node may need it back.
    fn reason_to_keep(&self) -> Option<Hold> {
        let scene = self.scene;
        let on_trial =
            scene.memory.trials.get(self.group.name()).into_iter().flat_map(|trial| &trial.workloads);
        for workload in on_trial {
            if scene.memory.workloads.placement_of(workload) == Placement::Undecided {
                return Some((WaitKind::Workload, format!("{workload} to be scheduled again")));
            }
        }
        scene.room_hold(self.group, self.drain).or_else(|| scene.trial_hold(self.group))
    }

    /// The load balancers that it must leave.
    fn balancers(&self) -> Vec<&Balancer> {
        if !self.scene.deregisters(self.group) || self.drain.given_up.contains(&GivenUp::Balancers) {
            return Vec::new();
        }
        self.scene.balancers(self.group).collect()
    }

    fn presence(&self, balancer: &Balancer) -> Presence {
        let id = &self.instance.id;
        let mut own: Vec<_> = match self.scene.snapshot.targets_of(balancer) {
            Ok(all) => {
                all.iter().filter(|t| t.id == *id && t.state != TargetState::Unused).cloned().collect()
            }
            Err(Unseen) => return Presence::Unknown,
        };
        // We, or an earlier run's cleanup, may have put it back too recently for that to show.
        let registration = self.scene.memory.registration(id, balancer);
        let seen_leaving = registration.was_seen() && self.drain.deregistered.contains_key(balancer);
        let may_be_back = matches!(registration.phase, TargetPhase::Registering(_))
            || self.scene.just_began() && self.scene.plan.is_resumed && !seen_leaving;
        let draining = own.iter().any(|target| target.state == TargetState::Draining);
        own.retain(|target| target.state != TargetState::Draining);
        if !own.is_empty() {
            Presence::Registered(own)
        } else if may_be_back {
            Presence::Unknown
        } else if draining {
            Presence::Draining
        } else {
            Presence::Gone
        }
    }

    fn deregistration(&self) -> Result<Option<Step>, Wait> {
        for balancer in self.balancers() {
            let Presence::Registered(targets) = self.presence(balancer) else { continue };
            match self.drain.deregistered.get(balancer) {
                Some(at) if self.scene.now < *at + DEREGISTER_AGAIN => continue,
                Some(_) => {}
                // The cordon checked this too, but it may be an earlier run's.
                None => {
                    if let Some(hold) = self.scene.balancer_hold(self.group, self.instance) {
                        return Err(self.health_wait(hold));
                    }
                }
            }
            return Ok(Some(Step::Deregister(self.subject(), balancer.clone(), targets)));
        }
        Ok(None)
    }

    fn wait_for_balancers(&self) -> Result<(), Wait> {
        for balancer in self.balancers() {
            let limit = match self.presence(balancer) {
                Presence::Gone => continue,
                Presence::Draining => LONGEST_DEREGISTRATION,
                Presence::Registered(_) | Presence::Unknown => self.scene.plan.policy.outage_timeout(),
            };
            return Err(
                self.wait((WaitKind::LoadBalancer, format!("{balancer} to let go of it")), Some(limit))
            );
        }
        Ok(())
    }
}

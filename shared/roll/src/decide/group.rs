//! One group's roll: which instance goes next, and whether the group can spare it.

use kops_model::{Group, Instance, Reason, Role, Standing, fleet::Power, marks::Mark};

use super::{Next, Reregistration, Scene, Step, Wait, WaitKind, drain::Draining, scene::Hold};
use crate::{
    Limits, WorkloadWait, blocker::Kind, event::Subject, memory::GroupMemory, plan::drain_cap, usable,
};

/// What losing an instance would cost its group. Instances go in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    /// Dead or never joined. It goes without a surge.
    Lost,
    /// It has no Node yet, and may still get one.
    Joining,
    /// Unready, cordoned, tainted or set aside: already no capacity.
    Idle,
    /// A ready, schedulable node that is not healthy.
    Ailing,
    /// Full capacity.
    Sound,
    /// Another controller is removing it, and gets the first chance to.
    Claimed,
}

struct Roll<'a> {
    scene: Scene<'a>,
    group: &'a Group,
    memory: &'a GroupMemory,
    limits: Limits,
    /// No new instance has proved itself yet.
    canary: bool,
    /// Checks of health are off for the next instance.
    waived: bool,
}

pub(super) fn decide<'a>(scene: &Scene<'a>, group: &'a Group, next: &mut Next) {
    match Roll::of(scene, group) {
        Some(roll) => roll.decide(next),
        None => next.steps.push(Step::Begin(group.name().clone())),
    }
}

/// A detach takes an instance out of its load balancers, so only one instance could surge at a time.
/// These are the detached instances to put back, so that the next one can be detached.
pub(super) fn reregistrations<'a>(scene: &Scene<'a>, group: &'a Group) -> Vec<Reregistration> {
    let Some(roll) = Roll::of(scene, group) else { return Vec::new() };
    let detached = scene.targets(group).filter(|instance| scene.memory.detached.contains(&instance.id));
    if scene.memory.cannot_register || roll.limits.max_surge <= detached.count().max(1) {
        return Vec::new();
    }
    match roll.next_to_surge(&roll.queue()) {
        Some(next) => scene.reregistrations(group, next),
        None => Vec::new(),
    }
}

impl<'a> Roll<'a> {
    /// `None` if the group has not begun.
    fn of(scene: &Scene<'a>, group: &'a Group) -> Option<Self> {
        let (plan, memory) = (scene.plan.group(group.name())?, scene.memory.groups.get(group.name())?);
        let proven = scene.staying(group).any(|instance| {
            scene.plan.is_new(group, instance)
                && !scene.memory.tainted.contains(&instance.id)
                && scene.why_unproven(group, instance).is_none()
        });
        // Karpenter launches only for pods that lack room, so it may never launch anything to prove.
        let canary = !proven && group.pool.is_some() && !scene.is_timed(group.role());
        let asking = scene.plan.policy.interactive && !scene.memory.stop_asking;
        let unseen_balancer = scene.balancers(group).count() < group.balancers().len();
        let limits =
            if canary || asking || unseen_balancer { plan.limits.one_at_a_time() } else { plan.limits };
        let waived = memory.waived || scene.is_timed(group.role());
        Some(Self { scene: *scene, group, memory, limits, canary, waived })
    }

    fn decide(&self, next: &mut Next) {
        let (scene, group) = (self.scene, self.group);
        let marks = self.marks();
        if !self.limits.drain_and_terminate {
            let finish = marks.is_empty().then(|| Step::Finish(group.name().clone()));
            return next.steps.extend(marks.into_iter().chain(finish));
        }
        let mut in_flight = 0;
        let shortage = self.shortage();
        for instance in scene.targets(group) {
            let Some(drain) = scene.memory.drains.get(&instance.id) else { continue };
            in_flight += 1;
            let surged = scene.memory.detached.contains(&instance.id);
            match (Draining { scene, group, instance, drain }).step(if surged {
                shortage.as_ref()
            } else {
                None
            }) {
                Ok(step) => next.steps.push(step),
                Err(wait) => next.waits.push(wait),
            }
        }
        if !marks.is_empty() {
            return next.steps.extend(marks);
        }
        match self.step(in_flight) {
            Ok(step) => next.steps.push(step),
            // A drain that is under way has its own deadline, and its end may lift the hold.
            Err(_) if in_flight > 0 => {}
            Err(hold) => {
                let timed = hold.0 == WaitKind::Turn || self.pause().is_some();
                let wait = scene.wait(Some(group), hold);
                next.waits.push(Wait { limit: wait.limit.filter(|_| !timed), ..wait });
            }
        }
    }

    /// Why the drains that a surge allowed must pause: a replacement that was ready has failed since.
    fn shortage(&self) -> Option<Hold> {
        if !self.scene.plan.policy.fail_on_validate_error || self.scene.memory.drains.is_empty() {
            return None;
        }
        self.capacity_hold(self.floor(), Worth::Ailing)?;
        if !self.is_full() {
            return Some(self.launch_hold());
        }
        let mut new = self
            .scene
            .staying(self.group)
            .filter(|instance| !self.scene.is_target(instance) && self.scene.plan.launched(instance));
        new.find_map(|instance| self.scene.why_unproven(self.group, instance))
    }

    fn marks(&self) -> Vec<Step> {
        let scene = self.scene;
        let work_left = scene.targets(self.group).any(|instance| instance.standing != Standing::Warm);
        let mark = |instance: &'a Instance| {
            let node = instance.node.as_ref().filter(|node| !scene.memory.marked.contains(&node.name))?;
            let subject = Subject::of(self.group, instance);
            if matches!(instance.standing, Standing::Warm | Standing::Leaving) || scene.is_going(instance) {
                None
            } else if scene.is_target(instance) {
                (!node.unschedulable && !node.bears(Mark::Taint)).then_some(Step::Taint(subject))
            } else {
                let fresh = !scene.plan.known.contains(&instance.id) || scene.is_young(instance);
                let at_risk =
                    fresh && work_left && self.limits.drain_and_terminate && self.group.role() == Role::Node;
                (at_risk && !node.bears(Mark::NoScaleDown)).then_some(Step::Shield(subject))
            }
        };
        self.group.instances.iter().filter_map(mark).collect()
    }

    /// The group's next step besides the drains that are under way, or why there is none.
    fn step(&self, in_flight: usize) -> Result<Step, Hold> {
        let (scene, group, policy) = (self.scene, self.group, &self.scene.plan.policy);
        hold(self.pause())?;
        if let Some(subject) = self.memory.unreported.first() {
            match self.replacement_hold() {
                None => return Ok(Step::Replaced(subject.clone())),
                Some(why) if policy.after_replace || policy.interactive => {
                    return self.detach().unwrap_or(Err(why));
                }
                Some(_) => {}
            }
        }
        // An outdated warm instance would be the next replacement, so those go before anything else.
        if let Some(warm) = scene.targets(group).find(|instance| instance.standing == Standing::Warm) {
            return Ok(Step::Terminate { subject: Subject::of(group, warm), through_pool: false });
        }
        let queue = self.queue();
        if queue.is_empty() {
            hold((in_flight > 0).then(|| (WaitKind::Turn, "its last drain".into())))?;
            hold(self.replacement_hold())?;
            let needed = if group.role() == Role::ControlPlane { group.target() } else { self.floor() };
            hold(self.capacity_hold(needed, Worth::Sound))?;
            return Ok(Step::Finish(group.name().clone()));
        }
        if group.role() != Role::Bastion && !scene.is_timed(group.role()) {
            hold(scene.control_plane_hold(Some(group)))?;
        }
        let needs_launch = queue.iter().any(|(_, instance)| instance.standing.is_attached());
        if needs_launch && group.suspends("Launch") && !policy.ignores(Kind::Suspended) {
            return Err((WaitKind::Launch, "the group's Launch process to be resumed".into()));
        }
        let surge_hold = match self.surge(&queue) {
            Some(Ok(step)) => return Ok(step),
            Some(Err(why)) => Some(why),
            None => None,
        };
        let mut first_hold = None;
        for (worth, instance) in &queue {
            // While the surge has room, an instance that can use it does not go without it.
            if self.can_surge(*worth, instance)
                && !scene.memory.detached.contains(&instance.id)
                && surge_hold.is_some()
            {
                continue;
            }
            match self.drain_hold(*worth, instance, in_flight) {
                None if policy.before_drain && !scene.memory.hooked.contains(&instance.id) => {
                    return Ok(Step::BeforeDrain(Subject::of(group, instance)));
                }
                None => return Ok(Step::Cordon(Subject::of(group, instance))),
                Some(why) => first_hold = first_hold.or(Some(why)),
            }
        }
        Err(first_hold.or(surge_hold).unwrap_or((WaitKind::Turn, "its turn".into())))
    }

    fn pause(&self) -> Option<Hold> {
        self.memory.paused_until.filter(|until| self.scene.now < *until)?;
        Some((WaitKind::Margin, "the interval to pass".into()))
    }

    /// The instances that have yet to begin their drain, in order. While any is lost or has not joined,
    /// the others stay.
    fn queue(&self) -> Vec<(Worth, &'a Instance)> {
        let scene = self.scene;
        let mut queue: Vec<_> =
            scene.targets(self.group).map(|instance| (self.worth(instance), instance)).collect();
        if queue.iter().any(|(worth, _)| *worth <= Worth::Joining) {
            queue.retain(|(worth, _)| *worth <= Worth::Joining);
        }
        queue.retain(|(_, instance)| !scene.memory.drains.contains_key(&instance.id));
        let own = scene.plan.policy.own_pod.as_ref().map(|own| &own.node);
        queue.sort_by_key(|(worth, instance)| {
            let is_own = own.is_some() && instance.node.as_ref().map(|node| &node.name) == own;
            (
                *worth,
                // A replacement that is outdated again has probably been found bad, so good nodes outlast it.
                !scene.plan.launched(instance),
                !scene.is_surging(self.group, instance),
                scene.is_healthy_target(self.group, instance),
                is_own,
                !instance.is_outdated(),
                !instance.needs_update(),
            )
        });
        queue
    }

    fn worth(&self, instance: &Instance) -> Worth {
        let scene = self.scene;
        let in_service = matches!(instance.standing, Standing::InService | Standing::Detached)
            && instance.power == Power::Running;
        if scene.snapshot.kube.is_none() || self.group.role() == Role::Bastion {
            return if in_service { Worth::Sound } else { Worth::Idle };
        }
        let Some(node) = &instance.node else {
            return if scene.is_young(instance) { Worth::Joining } else { Worth::Lost };
        };
        let takes_no_pods = node.unschedulable || scene.memory.tainted.contains(&instance.id);
        let excused = !scene.is_target(instance) && scene.plan.policy.ignores(Kind::Cordoned);
        if scene.memory.is_dead(&instance.id, scene.plan, scene.now) {
            Worth::Lost
        } else if node.removed_by().is_some() {
            Worth::Claimed
        } else if !in_service || !node.is_ready() || takes_no_pods && !excused {
            Worth::Idle
        } else if scene.is_healthy(instance) {
            Worth::Sound
        } else {
            Worth::Ailing
        }
    }

    fn can_surge(&self, worth: Worth, instance: &Instance) -> bool {
        self.limits.max_surge > 0 && worth > Worth::Joining && instance.standing == Standing::InService
    }

    /// The detach of an instance that is tagged, or what holds it up. Such an instance no longer counts as
    /// staying, so whatever else is awaited, only its detach lets the group be full again.
    fn detach(&self) -> Option<Result<Step, Hold>> {
        let (scene, group) = (self.scene, self.group);
        let tagged = scene.targets(group).find(|instance| {
            instance.standing == Standing::InService
                && scene.is_surging(group, instance)
                && !scene.memory.detached.contains(&instance.id)
                && !scene.is_going(instance)
        })?;
        // Detached before its tag can be read, an instance would be lost to a run that follows a crash.
        let unseen = !tagged.reasons.contains(&Reason::Detached);
        let why = unseen.then(|| (WaitKind::Launch, format!("the tag on {} to show", tagged.id)));
        let why = why.or_else(|| scene.balancer_hold(group, tagged));
        Some(hold(why).map(|()| Step::Detach(Subject::of(group, tagged))))
    }

    /// The next step of the surge or what holds it up, or `None` if the surge is full or has no taker.
    fn surge(&self, queue: &[(Worth, &'a Instance)]) -> Option<Result<Step, Hold>> {
        let (scene, group) = (self.scene, self.group);
        if let Some(detach) = self.detach() {
            return Some(detach);
        }
        let extra = scene.targets(group).filter(|instance| scene.is_surging(group, instance)).count();
        if extra >= self.limits.max_surge {
            return None;
        }
        let instance = self.next_to_surge(queue)?;
        let mut why = if scene.is_working(group, instance) { scene.failure_hold() } else { None };
        if extra == 0 {
            why = why.or_else(|| self.replacement_hold());
        }
        let why = why.or_else(|| scene.balancer_hold(group, instance));
        Some(hold(why).map(|()| Step::Tag(Subject::of(group, instance))))
    }

    fn next_to_surge(&self, queue: &[(Worth, &'a Instance)]) -> Option<&'a Instance> {
        let detached = &self.scene.memory.detached;
        let next = queue.iter().find(|(worth, i)| self.can_surge(*worth, i) && !detached.contains(&i.id));
        next.map(|(_, instance)| *instance)
    }

    /// Why no further working node is drained: moved workloads fail on new nodes, or are on trial there.
    fn new_nodes_hold(&self, in_flight: usize) -> Option<Hold> {
        let scene = self.scene;
        if let Some(failure) = scene.failure_hold() {
            return Some(failure);
        }
        let trial = scene.memory.trials.get(self.group.name());
        if scene.plan.policy.wait_for_workloads == WorkloadWait::None
            || trial.is_some_and(|trial| trial.passed)
        {
            return None;
        }
        // Until a drain's pods are listed, we do not know whether it has any to put on trial.
        let unlisted = scene.memory.drains.values().any(|drain| drain.first_pods.is_none());
        if in_flight > 0 && (unlisted || trial.is_some_and(|trial| !trial.workloads.is_empty())) {
            return Some((WaitKind::Turn, "the group's first drain".into()));
        }
        if self.waived { None } else { scene.trial_hold(self.group) }
    }

    /// Why `instance` may not begin its drain.
    fn drain_hold(&self, worth: Worth, instance: &Instance, in_flight: usize) -> Option<Hold> {
        let (scene, group) = (self.scene, self.group);
        let counts = matches!(worth, Worth::Ailing | Worth::Sound);
        if worth == Worth::Joining {
            return Some((WaitKind::Boot, format!("{}, which has not joined", instance.id)));
        }
        // A lost node is not held by the drain of a live one, whose budget may be waiting for its pods to go.
        let is_lost = |other: &&Instance| scene.is_going(other) && self.worth(other) == Worth::Lost;
        let in_its_way =
            if worth == Worth::Lost { scene.targets(group).filter(is_lost).count() } else { in_flight };
        if in_its_way >= if counts { self.limits.max_draining } else { 1 } {
            return Some((WaitKind::Turn, "another drain in the group".into()));
        }
        if scene.is_working(group, instance)
            && let Some(why) = self.new_nodes_hold(in_flight)
        {
            return Some(why);
        }
        // No count stops an instance that is no capacity, so it waits for the last replacement in place
        // of one. So does every instance of a group that has no target to count against.
        let by_replacement = self.canary || !counts || group.pool.is_none();
        let why = self.replacement_hold().filter(|_| by_replacement);
        let why = why
            .or_else(|| self.capacity_hold(self.floor() + 1, worth).filter(|_| counts && self.floor() > 0));
        let why = why.or_else(|| scene.balancer_hold(group, instance));
        // A lost node's pods are down already, and may be the very ones that need its replacement.
        if why.is_some() || worth == Worth::Lost {
            return why;
        }
        let node = instance.node.as_ref()?;
        // A replacement that is outdated again may be what the workloads suffer from.
        if !self.waived && !scene.plan.launched(instance) {
            let critical = if worth == Worth::Sound { scene.memory.critical.hold(&node.name) } else { None };
            let why =
                scene.workload_hold().or(critical.map(|message| (WaitKind::Workload, message.to_owned())));
            if why.is_some() {
                return why;
            }
        }
        let evicting = scene.memory.drains.iter().filter(|(id, drain)| {
            let mut groups = scene.snapshot.instances().filter(|(_, other)| &&other.id == id);
            drain.emptied.is_none() && groups.any(|(group, _)| scene.memory.is_active(group.name()))
        });
        let full = evicting.count() >= drain_cap(&scene.plan.groups, &scene.plan.policy);
        full.then(|| (WaitKind::Turn, "a drain in another group (--max-draining)".into()))
    }

    /// The fewest ready, schedulable nodes that we may leave the group with.
    fn floor(&self) -> usize {
        self.group.target().saturating_sub(self.limits.max_unavailable)
    }

    /// Why the group does not have `needed` nodes. Old ones that are merely ailing count if `least` says
    /// so, which lets a roll replace nodes whose critical pods only the new image can mend.
    fn capacity_hold(&self, needed: usize, least: Worth) -> Option<Hold> {
        let (scene, group) = (self.scene, self.group);
        let counts = |instance: &&Instance| {
            let worth = self.worth(instance);
            if scene.is_target(instance) {
                !scene.is_going(instance) && (least..=Worth::Sound).contains(&worth)
            } else {
                worth == Worth::Sound && scene.why_unproven(group, instance).is_none()
            }
        };
        if self.waived || group.instances.iter().filter(counts).count() >= needed {
            return None;
        }
        let lacking = scene.staying(group).filter(|instance| !counts(instance) && !scene.is_going(instance));
        let explain = |instance: &Instance| {
            let unschedulable = || {
                let why = match usable::blocking_taint(scene.snapshot, scene.plan, group, instance) {
                    Some(taint) => format!("cannot take pods because of its taint {taint}"),
                    None => "is cordoned or being removed".into(),
                };
                (WaitKind::Boot, format!("{}, which {why}", instance.id))
            };
            scene.why_unproven(group, instance).unwrap_or_else(unschedulable)
        };
        Some(lacking.map(explain).min().filter(|_| self.is_full()).unwrap_or_else(|| self.launch_hold()))
    }

    /// Why the replacements that our removals called for are not all ready.
    fn replacement_hold(&self) -> Option<Hold> {
        match &self.memory.awaited {
            _ if self.waived => None,
            None => Some(self.launch_hold()),
            Some(awaited) => {
                let newcomers = self.group.instances.iter().filter(|instance| awaited.contains(&instance.id));
                newcomers.filter_map(|instance| self.scene.why_unproven(self.group, instance)).min()
            }
        }
    }

    fn is_full(&self) -> bool {
        self.scene.staying(self.group).count() >= self.group.target()
    }

    fn launch_hold(&self) -> Hold {
        let (has, target) = (self.scene.staying(self.group).count(), self.group.target());
        if has >= target {
            return (WaitKind::Launch, "a fresh reading of the group".into());
        }
        let mut message = format!("a replacement to launch ({has} of {target} instances)");
        if let Some(held) =
            self.group.instances.iter().find(|instance| instance.lifecycle == "Terminating:Wait")
        {
            let hooks = self.group.pool.iter().flat_map(|pool| &pool.termination_hooks);
            let names: String = hooks.map(|hook| format!(" {hook}")).collect();
            message += &format!("; lifecycle hook{names} holds {} in Terminating:Wait", held.id);
        }
        (WaitKind::Launch, message)
    }
}

fn hold(why: Option<Hold>) -> Result<(), Hold> {
    why.map_or(Ok(()), Err)
}

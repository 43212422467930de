//! What happens as time passes: boots, shutdowns, replacements, scale-in, draining and volume moves.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::resources::split_target;
use super::{
    Activity, EndedBy, Ending, Group, Instance, Role, State, Target, TargetState, Withdrawal, World,
};

impl World {
    pub(super) fn advance(&mut self, now: Instant) {
        self.now = now;
        self.advance_targets();
        let due: Vec<_> = self.instances.values().filter(|i| is_changing(i)).map(|i| i.id.clone()).collect();
        for id in due {
            self.advance_instance(&id);
        }
        self.scale_groups();
        self.move_volumes();
    }

    /// Shuts an instance down at once. Its group finds out later.
    pub(super) fn terminate(&mut self, id: &str, by: EndedBy) {
        self.end(id, by);
        self.shut_down(id);
    }

    /// Terminates as Auto Scaling does: load balancers drain and the hook runs before the shutdown.
    pub(super) fn retire(&mut self, id: &str, by: EndedBy) {
        self.end(id, by);
        self.set_lifecycle(id, "Terminating");
        self.log_departure(id, "Terminating");
        self.deregister_from_group(id);
    }

    /// Lets an instance that waits in `Terminating:Wait` shut down, as `CompleteLifecycleAction` does.
    pub fn complete_termination_hook(&mut self, id: &str) {
        if self.instance(id).lifecycle == "Terminating:Wait" {
            self.shut_down(id);
            self.set_lifecycle(id, "Terminated");
        }
    }

    /// `DetachInstances` only starts an activity. The group launches a replacement meanwhile.
    pub(super) fn begin_detach(&mut self, id: &str) {
        if self.detach_delay.is_zero() {
            return self.detach_at_once(id);
        }
        self.keep_listed(id);
        self.log_departure(id, "Detaching");
        self.set_lifecycle(id, "Detaching");
        self.instance(id).owes_deregistration = true;
    }

    pub(super) fn detach_at_once(&mut self, id: &str) {
        self.keep_listed(id);
        self.log_departure(id, "Detaching");
        self.deregister_from_group(id);
        self.leave_group(id);
    }

    fn advance_detach(&mut self, id: &str) {
        let Some(group) = self.group_of(id) else { return };
        let delays = group.balancers().into_iter().filter_map(|key| self.balancers.get(&key));
        let drain = delays.map(|balancer| balancer.deregistration_delay).max().unwrap_or(Duration::ZERO);
        let age = self.now - self.instances[id].lifecycle_since;
        if age >= self.detach_delay && std::mem::take(&mut self.instance(id).owes_deregistration) {
            self.deregister_from_group(id);
        }
        if age >= self.detach_delay + drain {
            self.leave_group(id);
        }
    }

    fn leave_group(&mut self, id: &str) {
        self.set_lifecycle(id, "Detached");
        let instance = self.instance(id);
        instance.asg = None;
        instance.protected = false;
        instance.tags.remove("aws:autoscaling:groupName");
    }

    pub(super) fn enter_service(&mut self, id: &str) {
        self.set_lifecycle(id, "InService");
        let group = self.group_of(id).filter(|group| !group.suspended.contains("AddToLoadBalancer"));
        for key in group.map(Group::balancers).unwrap_or_default() {
            self.register(&key, id);
        }
    }

    pub(super) fn register(&mut self, key: &str, id: &str) {
        let Some(balancer) = self.balancers.get_mut(key) else { return };
        if balancer.targets.get(id).is_none_or(|target| target.state == TargetState::Draining) {
            balancer.targets.insert(id.into(), Target { state: TargetState::Initial, since: self.now });
        }
    }

    /// Starts a drain. Asking again does not start it over.
    pub(super) fn deregister(&mut self, key: &str, id: &str) {
        self.raw_target_states.remove(&(key.into(), id.into()));
        self.withdraw(key, id, TargetState::Draining);
    }

    pub(super) fn move_volumes(&mut self) {
        for volume in self.volumes.values_mut() {
            let holder = volume.attached_to.as_ref().and_then(|id| self.instances.get(id));
            if holder.is_none_or(|holder| holder.state == State::Terminated) {
                let can_take = |i: &&Instance| i.is_running() && i.asg.as_ref() == Some(&volume.asg);
                let next_holder = if volume.stuck { None } else { self.instances.values().find(can_take) };
                volume.attached_to = next_holder.map(|next_holder| next_holder.id.clone());
            }
        }
    }

    fn withdraw(&mut self, key: &str, target_key: &str, state: TargetState) {
        let Some(balancer) = self.balancers.get_mut(key) else { return };
        let Some(target) = balancer.targets.get_mut(target_key) else { return };
        if target.state == TargetState::Draining {
            return;
        }
        let before = std::mem::replace(target, Target { state, since: self.now });
        balancer.lowest_healthy = balancer.lowest_healthy.min(balancer.healthy());
        let id = split_target(target_key).0;
        let ending = self.instances.get(id).and_then(|instance| instance.ended.as_ref());
        if before.state == TargetState::Healthy && ending.is_none_or(|ending| ending.by != EndedBy::Cloud) {
            self.withdrawals.push(Withdrawal {
                at: self.now,
                balancer: key.into(),
                instance: id.into(),
                healthy_left: self.healthy_instances(key),
                wanted: self.wanted_in(key),
            });
        }
    }

    fn advance_targets(&mut self) {
        let answers = |key: &str| {
            let id = split_target(key).0;
            self.joined.as_ref().is_none_or(|joined| joined.contains(id))
                || self.instances.get(id).is_some_and(|instance| instance.role == Role::Bastion)
        };
        for balancer in self.balancers.values_mut() {
            let verdict =
                if balancer.fail_new_targets { TargetState::Unhealthy } else { TargetState::Healthy };
            balancer.targets.retain(|key, target| match target.state {
                TargetState::Initial if !answers(key) => true,
                TargetState::Initial if self.now - target.since >= self.timing.target_healthy => {
                    *target = Target { state: verdict, since: self.now };
                    true
                }
                TargetState::Draining => self.now - target.since < balancer.deregistration_delay,
                _ => true,
            });
            balancer.lowest_healthy = balancer.lowest_healthy.min(balancer.healthy());
        }
    }

    fn advance_instance(&mut self, id: &str) {
        let instance = &self.instances[id];
        let age = self.now - instance.state_since;
        match instance.state {
            State::Pending if age >= self.timing.launch => {
                self.set_state(id, State::Running);
                if self.instances[id].lifecycle == "Pending" {
                    self.enter_service(id);
                }
            }
            State::ShuttingDown if age >= self.timing.shutdown => self.set_state(id, State::Terminated),
            _ => {}
        }

        if self.instances[id].lifecycle == "Detaching" {
            return self.advance_detach(id);
        }
        let (instance, Some(group)) = (&self.instances[id], self.group_of(id)) else { return };
        let Some(ending) = &instance.ended else { return };
        let hook = group.termination_hook.as_ref().map(|(_, wait)| *wait);
        let is_draining = |key: &String| self.balancers.get(key).is_some_and(|b| b.targets.contains_key(id));
        let is_blind =
            ["HealthCheck", "ReplaceUnhealthy", "Terminate"].iter().any(|p| group.suspended.contains(*p));
        match instance.lifecycle.as_str() {
            "Terminated" => {}
            "Terminating" if group.balancers().iter().any(is_draining) => {}
            "Terminating" if hook.is_some() => self.set_lifecycle(id, "Terminating:Wait"),
            "Terminating:Wait" if hook.is_some_and(|wait| self.now - instance.lifecycle_since < wait) => {}
            "Terminating" | "Terminating:Wait" => {
                self.shut_down(id);
                self.set_lifecycle(id, "Terminated");
            }
            _ if is_blind || self.now - ending.at < self.timing.notice => {}
            _ if instance.is_warm() => self.set_lifecycle(id, "Terminated"),
            _ => self.retire(id, EndedBy::Cloud),
        }
    }

    fn scale_groups(&mut self) {
        let mut sizes: BTreeMap<&str, (usize, usize)> = BTreeMap::new();
        for instance in self.instances.values() {
            let Some(asg) = &instance.asg else { continue };
            let (counted, warm) = sizes.entry(asg).or_default();
            *counted += if instance.is_counted() { instance.weight.unwrap_or(1) } else { 0 };
            *warm += usize::from(instance.is_warm());
        }
        let off_size: Vec<_> = (self.groups.values())
            .map(|group| (group, sizes.get(group.name.as_str()).copied().unwrap_or_default()))
            .filter(|(group, (counted, warm))| *counted != group.desired || *warm < group.warm_size)
            .map(|(group, size)| (group.clone(), size))
            .collect();
        for (group, (counted, warm)) in off_size {
            if counted > group.desired {
                self.scale_in(&group, counted - group.desired);
            } else {
                let weight = self.weights.get(&group.name).copied().unwrap_or(1);
                self.scale_out(
                    &group,
                    (group.desired - counted).div_ceil(weight),
                    group.warm_size.saturating_sub(warm),
                );
            }
        }
    }

    fn scale_in(&mut self, group: &Group, mut excess: usize) {
        if group.suspended.contains("Terminate") {
            return;
        }
        let may_go = |i: &&Instance| i.asg.as_ref() == Some(&group.name) && i.is_counted() && !i.protected;
        let mut order: Vec<_> = self
            .instances
            .values()
            .filter(may_go)
            .map(|i| (!i.is_gone(), i.launched, i.id.clone()))
            .collect();
        order.sort();
        for (_, _, id) in order {
            // A group with weights stays above its desired capacity rather than fall below it.
            let Some(left) = excess.checked_sub(self.instances[&id].weight.unwrap_or(1)) else { continue };
            excess = left;
            self.retire(&id, EndedBy::Cloud);
        }
    }

    fn scale_out(&mut self, group: &Group, missing: usize, missing_warm: usize) {
        if group.suspended.contains("Launch") {
            return;
        }
        if let Some(error) = &group.launch_error {
            if group.activities.last().is_none_or(|last| last.error != group.launch_error) {
                let description = format!("Launching a new EC2 instance.  Status Reason: {error}");
                self.log(&group.name, description, Some(error.clone()));
            }
            return;
        }
        for _ in 0..missing {
            let id = match self.start_warm(&group.name) {
                Some(id) => id,
                None => self.new_instance(group, "Pending", State::Pending),
            };
            self.log(&group.name, format!("Launching a new EC2 instance: {id}"), None);
        }
        for _ in 0..missing_warm {
            self.new_instance(group, "Warmed:Stopped", State::Stopped);
        }
    }

    fn start_warm(&mut self, asg: &str) -> Option<String> {
        let is_ready = |i: &&mut Instance| i.is_warm() && !i.is_gone() && i.asg.as_deref() == Some(asg);
        let instance = self.instances.values_mut().find(is_ready)?;
        (instance.started, instance.launched, instance.seeded) = (self.now, SystemTime::now(), false);
        let id = instance.id.clone();
        self.set_state(&id, State::Pending);
        self.set_lifecycle(&id, "Pending");
        Some(id)
    }

    fn end(&mut self, id: &str, by: EndedBy) {
        if self.instance(id).ended.is_some() {
            return;
        }
        self.keep_listed(id);
        let ending = Ending { at: self.now, by, still_in_balancers: self.balancers_holding(id) };
        self.instance(id).ended = Some(ending);
        self.end_hooks.iter().for_each(|hook| hook(&self.instances[id]));
    }

    fn shut_down(&mut self, id: &str) {
        if !self.instance(id).is_gone() {
            self.set_state(id, State::ShuttingDown);
            for key in self.balancers_holding(id) {
                for target in self.balancers[&key].keys_of(id) {
                    self.withdraw(&key, &target, TargetState::Unused);
                }
            }
        }
    }

    fn keep_listed(&mut self, id: &str) {
        let until = self.now + self.timing.stale;
        let instance = self.instance(id);
        if instance.lifecycle == "InService" {
            instance.stale = instance.asg.clone().map(|asg| (asg, until));
        }
    }

    fn deregister_from_group(&mut self, id: &str) {
        for key in self.group_of(id).map(Group::balancers).unwrap_or_default() {
            self.deregister(&key, id);
        }
    }

    fn log_departure(&mut self, id: &str, verb: &str) {
        let Some(asg) = self.instance(id).asg.clone() else { return };
        self.log(&asg, format!("{verb} EC2 instance: {id}"), None);
    }

    fn log(&mut self, asg: &str, description: String, error: Option<String>) {
        let group = self.group(asg);
        let id = format!("00000000-0000-4000-8000-{:012x}", group.activities.len());
        group.activities.push(Activity { id, description, error, at: SystemTime::now() });
    }

    fn balancers_holding(&self, id: &str) -> Vec<String> {
        self.balancers
            .iter()
            .filter(|(_, b)| b.targets.keys().any(|target| split_target(target).0 == id))
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub(super) fn group_of(&self, id: &str) -> Option<&Group> {
        self.groups.get(self.instances.get(id)?.asg.as_ref()?)
    }

    fn set_state(&mut self, id: &str, state: State) {
        let now = self.now;
        let instance = self.instance(id);
        (instance.state, instance.state_since) = (state, now);
    }

    fn set_lifecycle(&mut self, id: &str, lifecycle: &str) {
        let now = self.now;
        let instance = self.instance(id);
        (instance.lifecycle, instance.lifecycle_since) = (lifecycle.into(), now);
    }
}

fn is_changing(instance: &Instance) -> bool {
    matches!(instance.state, State::Pending | State::ShuttingDown)
        || instance.lifecycle == "Detaching"
        || (instance.ended.is_some() && instance.asg.is_some() && instance.lifecycle != "Terminated")
}

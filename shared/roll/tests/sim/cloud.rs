//! How the simulated cloud behaves: pools, instances, target groups and etcd volumes.

use kops_model::{
    Role, example,
    fleet::{Balancer, Machine, Member, Pool, Power, Target, TargetState},
};

use crate::world::{CLUSTER, CURRENT, Defect, Ms, SECOND, World, timestamp};

const START: Ms = SECOND;
const SHUTDOWN: Ms = 8 * SECOND;
const ETCD_START: Ms = 20 * SECOND;
const HEALTH_CHECKS: Ms = 4 * SECOND;

impl World {
    pub fn run_pools(&mut self) {
        for group in 0..self.groups.len() {
            let own = &self.groups[group];
            let attached = |vm: &usize| {
                let vm = &self.vms[*vm];
                vm.group == group && matches!(vm.lifecycle, Some("Pending" | "InService"))
            };
            let size = (0..self.vms.len()).filter(attached).count();
            let wanted = if own.karpenter { usize::from(self.lacks_room(group)) } else { own.target };
            if size + own.launching < wanted {
                if own.launch_error.is_none() && !own.suspended.contains("Launch") {
                    let missing = wanted - size - own.launching;
                    self.groups[group].launching += missing;
                    (0..missing)
                        .for_each(|_| self.after(self.delays.launch, move |world| world.launch(group)));
                }
            } else if size > wanted {
                let newest = (0..self.vms.len()).rfind(attached).unwrap();
                self.vms[newest].lost_at = Some(self.now);
                self.terminate_in_pool(newest);
            }
        }
        for vm in 0..self.vms.len() {
            let group = self.vms[vm].group;
            let wants =
                self.role(vm) == Role::ControlPlane && self.vms[vm].runs() && self.vms[vm].node.is_some();
            if wants && !self.vms.iter().any(|other| other.group == group && other.has_volumes) {
                self.vms[vm].has_volumes = true;
                self.after(ETCD_START, move |world| {
                    world.vms[vm].serves = world.vms[vm].runs() && !world.groups[group].bad_etcd;
                });
            }
        }
    }

    /// Karpenter launches one instance at a time, and only for pods that have no node.
    fn lacks_room(&self, group: usize) -> bool {
        let booting = self.vms.iter().any(|vm| vm.group == group && vm.is_alive() && vm.node.is_none());
        let pinned = |app: usize| self.apps[app].group == Some(group);
        !booting && self.pods.iter().any(|pod| pod.vm.is_none() && pod.app.is_some_and(pinned))
    }

    fn launch(&mut self, group: usize) {
        self.groups[group].launching -= 1;
        let warm = self.vms.iter().position(|vm| vm.group == group && vm.is_warm() && vm.is_alive());
        let vm = warm.unwrap_or_else(|| self.add_vm(group, CURRENT, "Pending", Power::Pending));
        if warm.is_some() {
            let own = &mut self.vms[vm];
            (own.lifecycle, own.power, own.launched) = (Some("Pending"), Some(Power::Pending), self.now);
            self.refill_warm_pool(group);
        }
        match self.groups[group].good_launches.checked_sub(1) {
            Some(left) => self.groups[group].good_launches = left,
            None => self.vms[vm].defect = self.groups[group].defect,
        }
        self.tell(format!("launched {} with {:?}", self.vms[vm].id, self.vms[vm].defect));
        self.after(START, move |world| {
            let own = &mut world.vms[vm];
            if own.is_alive() {
                (own.power, own.lifecycle) = (Some(Power::Running), own.lifecycle.map(|_| "InService"));
                world.register(vm);
            }
        });
        self.after(self.delays.boot, move |world| {
            if world.vms[vm].runs() && !world.groups[group].bad_image {
                world.join(vm, false);
                world.check_target(vm);
            }
        });
    }

    fn refill_warm_pool(&mut self, group: usize) {
        self.after(10 * SECOND, move |world| {
            _ = world.add_vm(group, CURRENT, "Warmed:Stopped", Power::Stopped)
        });
    }

    pub fn register(&mut self, vm: usize) {
        let balanced = self.groups[self.vms[vm].group].balancer.is_some();
        if balanced && self.vms[vm].target != Some(TargetState::Healthy) {
            self.vms[vm].target = Some(TargetState::Unhealthy);
            self.check_target(vm);
        }
    }

    fn check_target(&mut self, vm: usize) {
        self.after(HEALTH_CHECKS, move |world| {
            let bastion = world.role(vm) == Role::Bastion;
            let own = &mut world.vms[vm];
            let passes =
                own.runs() && (bastion || own.is_ready()) && own.defect != Some(Defect::FailsHealthCheck);
            if own.target == Some(TargetState::Unhealthy) && passes {
                own.target = Some(TargetState::Healthy);
            }
        });
    }

    /// Starts to take an instance out of its target group, and says how long that takes.
    pub fn deregister(&mut self, vm: usize) -> Ms {
        let delay = self.groups[self.vms[vm].group].balancer.filter(|_| self.vms[vm].target.is_some());
        let Some(delay) = delay else { return 0 };
        if self.vms[vm].target.replace(TargetState::Draining) != Some(TargetState::Draining) {
            let began = self.now;
            self.vms[vm].draining_since = began;
            self.after(delay, move |world| {
                let own = &mut world.vms[vm];
                own.target.take_if(|state| *state == TargetState::Draining && own.draining_since == began);
            });
        }
        delay
    }

    pub fn detach(&mut self, vm: usize) {
        let own = &mut self.vms[vm];
        (own.lifecycle, own.protected, own.deregistration_due) = (Some("Detaching"), false, true);
        self.after(self.delays.detach, move |world| {
            world.vms[vm].deregistration_due = false;
            let delay = world.deregister(vm);
            world.after(delay + SECOND, move |world| world.vms[vm].lifecycle = None);
        });
    }

    pub fn terminate(&mut self, vm: usize) {
        if matches!(self.vms[vm].power, None | Some(Power::ShuttingDown)) {
            return;
        }
        if self.vms[vm].is_warm() {
            self.refill_warm_pool(self.vms[vm].group);
        }
        (self.vms[vm].power, self.vms[vm].serves) = (Some(Power::ShuttingDown), false);
        self.silence(vm);
        self.after(SHUTDOWN, move |world| {
            let own = &mut world.vms[vm];
            (own.power, own.has_volumes, own.target) = (None, false, None);
        });
        self.after(30 * SECOND, move |world| world.delete_node(vm));
        let own = &self.vms[vm];
        let unchecked =
            own.lifecycle == Some("Standby") || self.groups[own.group].suspended.contains("HealthCheck");
        if unchecked && !own.lifecycle.is_some_and(|state| state.contains("Terminat")) {
            return;
        }
        self.after(self.delays.notice, move |world| {
            world.vms[vm].lifecycle = world.vms[vm].lifecycle.map(|_| "Terminating");
            world.after(SHUTDOWN, move |world| world.vms[vm].lifecycle = None);
        });
    }

    pub fn terminate_in_pool(&mut self, vm: usize) {
        self.vms[vm].lifecycle = Some("Terminating");
        let (delay, hook) = (self.deregister(vm), self.groups[self.vms[vm].group].hook);
        self.after(delay, move |world| {
            let state = if hook > 0 { "Terminating:Wait" } else { "Terminating" };
            world.vms[vm].lifecycle = world.vms[vm].lifecycle.and(Some(state));
            world.after(hook, move |world| world.terminate(vm));
        });
    }

    /// The cloud takes an instance back without notice.
    pub fn reclaim(&mut self, vm: usize) {
        self.tell(format!("reclaimed {}", self.vms[vm].id));
        self.vms[vm].lost_at = Some(self.now);
        self.terminate(vm);
    }

    pub fn resize(&mut self, group: usize, target: usize) {
        self.tell(format!("resized {} to {target}", self.groups[group].name));
        let own = &mut self.groups[group];
        own.past_targets.push((self.now, own.target));
        own.target = target;
    }

    pub fn balancer(&self, group: usize) -> Balancer {
        Balancer::TargetGroup(format!("arn:targetgroup/{}/1", self.groups[group].name))
    }

    fn pool(&self, group: usize) -> Pool {
        let own = &self.groups[group];
        let members = self.vms.iter().filter(|vm| vm.group == group).filter_map(|vm| {
            let lifecycle = vm.lifecycle?.into();
            Some(Member {
                id: vm.id.clone(),
                lifecycle,
                launch: example::launch(vm.version),
                protected: vm.protected,
            })
        });
        Pool {
            name: self.spec(group).pool_name(CLUSTER),
            group: Some(own.name.as_str().into()),
            role: Some(own.role),
            min: 0,
            max: 100,
            target: own.target,
            launch: example::launch(CURRENT),
            suspended: own.suspended.clone(),
            balancers: own.balancer.iter().map(|_| self.balancer(group)).collect(),
            members: members.collect(),
            termination_hooks: (own.hook > 0).then(|| "save-logs".into()).into_iter().collect(),
        }
    }

    pub fn publish_cloud(&mut self) {
        let pooled = (0..self.groups.len()).filter(|group| !self.groups[*group].karpenter);
        let pools = pooled.map(|group| self.pool(group)).collect();
        let machines = self.vms.iter().filter_map(|vm| {
            Some(Machine {
                power: vm.power?,
                id: vm.id.clone(),
                launched: timestamp(vm.launched),
                group: Some(self.groups[vm.group].name.as_str().into()),
                detached_from: vm.tagged.then(|| "pool".into()),
                karpenter: self.groups[vm.group].karpenter,
            })
        });
        let machines = machines.collect();
        let targets = self.vms.iter().filter_map(|vm| Some((vm, vm.target?))).flat_map(|(vm, state)| {
            vm.ports
                .iter()
                .map(move |port| (vm.group, Target { state, id: vm.id.clone(), port: Some(*port) }))
        });
        let targets = targets.collect();
        let at = [(); 3].map(|()| self.shows_at(self.delays.cloud));
        self.pools.publish(at[0], pools, PartialEq::eq);
        self.machines.publish(at[1], machines, PartialEq::eq);
        self.targets.publish(at[2], targets, PartialEq::eq);
    }
}

//! How the simulated cloud behaves: pools, instances, target groups and etcd volumes.

use kops_model::{
    Role, Standing,
    cloud::{Backend, BackendState, Power},
};
use kops_provider::aws::{Ec2Instance, Launch, LoadBalancer, Member, ScalingGroup, scaling_group_name};

use crate::world::{CLUSTER, CURRENT, Defect, Ms, SECOND, World, timestamp};

const START: Ms = SECOND;
const SHUTDOWN: Ms = 8 * SECOND;
const ETCD_START: Ms = 20 * SECOND;
const HEALTH_CHECKS: Ms = 4 * SECOND;

/// How long the owner of a cloud that refills on request takes to make up for a loss that is not a roll's.
const OWNER_REFILL: Ms = 45 * SECOND;

/// How a cloud replaces machines. Between them these cover every cloud that kOps can roll.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum CloudKind {
    /// Like AWS: a pool launches for each instance that is detached or terminated.
    #[default]
    Detaches,
    /// Like GCE: a surge grows the pool, and the old instance's removal shrinks it. Any other instance that
    /// goes is recreated under its name.
    Grows,
    /// Like Hetzner and OpenStack: there is no surge, and nothing launches until someone asks.
    RefillsOnRequest,
}

/// One machine, as a cloud that is not like AWS lists it.
#[derive(Clone, PartialEq)]
pub struct Listed {
    pub vm: usize,
    pub standing: Standing,
    pub power: Power,
    pub version: u32,
    pub has_surge: bool,
}

fn launch_template(version: u32) -> Option<Launch> {
    Some(Launch::Template { id: "lt-1".into(), version: version.to_string() })
}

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
                if own.launch_error.is_none()
                    && !own.suspended.contains("Launch")
                    && self.cloud != CloudKind::RefillsOnRequest
                {
                    let missing = wanted - size - own.launching;
                    self.groups[group].launching += missing;
                    (0..missing)
                        .for_each(|_| self.after(self.delays.launch, move |world| _ = world.launch(group)));
                }
            } else if size > wanted {
                let newest = (0..self.vms.len()).rfind(attached).unwrap();
                self.vms[newest].lost_at = Some(self.now);
                self.scale_in(newest);
            }
        }
        for vm in 0..self.vms.len() {
            let group = self.vms[vm].group;
            let wants = self.role(vm) == Role::ControlPlane
                && self.vms[vm].runs()
                && self.vms[vm].node.is_some()
                && !self.vms[vm].has_leftover_node;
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

    fn launch(&mut self, group: usize) -> usize {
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
        if self.cloud == CloudKind::Grows {
            let lacks_replacement = |old: &usize| {
                let own = &self.vms[*old];
                own.group == group && own.is_detached() && self.vms.iter().all(|it| it.surge_of != Some(*old))
            };
            self.vms[vm].surge_of = (0..self.vms.len()).find(lacks_replacement);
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
        vm
    }

    /// Launches what the group lacks. As `kops update cluster` does, it counts machines that are still
    /// shutting down.
    pub fn refill(&mut self, group: usize) {
        self.tell(format!("refills {}", self.groups[group].name));
        let existing = self.vms.iter().filter(|vm| vm.group == group && vm.power.is_some()).count();
        for _ in existing..self.groups[group].target {
            self.groups[group].launching += 1;
            self.launch(group);
        }
    }

    /// If a run died with the only API server gone, a rerun with `--cloudonly` refills its group.
    pub fn refill_lost_control_plane(&mut self) {
        let is_lost =
            self.vms.iter().all(|vm| !vm.is_alive() || self.groups[vm.group].role != Role::ControlPlane);
        if is_lost && self.cloud == CloudKind::RefillsOnRequest {
            self.refill(0);
            self.settle();
        }
    }

    /// Grows the pool by one, unless it has been grown for `vm` already.
    pub fn grow(&mut self, vm: usize) {
        (self.vms[vm].tagged, self.vms[vm].lifecycle) = (true, None);
    }

    fn scale_in(&mut self, vm: usize) {
        if self.cloud == CloudKind::Detaches {
            return self.terminate_in_pool(vm);
        }
        // If the pool drops the instance that a surge added, it is back at the size that it had before.
        let surging = self.vms[vm].surge_of.take().filter(|old| self.vms[*old].is_alive());
        if let Some(old) = surging {
            self.strike("surge undone");
            self.groups[self.vms[vm].group].target += 1;
            let own = &mut self.vms[old];
            (own.tagged, own.lifecycle, own.surge_lost_at) = (false, Some("InService"), Some(self.now));
        }
        self.shut_down(vm);
        self.vms[vm].lifecycle = None;
    }

    /// Once `old` has shut down, starts a new machine under its name. A Node that nobody has deleted stays.
    fn recreate(&mut self, old: usize) {
        let (group, has_surge) = (self.vms[old].group, self.vms[old].is_detached());
        self.groups[group].launching += usize::from(!has_surge);
        self.after(SHUTDOWN, move |world| {
            // The roll has removed it meanwhile, which shrinks the pool.
            if has_surge && world.vms[old].ended {
                return;
            }
            world.groups[group].launching += usize::from(has_surge);
            let new = world.launch(group);
            world.strike("reused name");
            world.vms[new].name = world.vms[old].name.clone();
            world.vms[new].surge_of = world.vms[old].surge_of.take();
            world.hand_over_node(old, new);
            if has_surge {
                world.strike("recreated during its surge");
                world.grow(new);
                world.vms[new].selected = true;
                world.vms[new].lost_at = Some(world.now);
                world
                    .vms
                    .iter_mut()
                    .filter(|it| it.surge_of == Some(old))
                    .for_each(|it| it.surge_of = Some(new));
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
        if balanced && self.vms[vm].target != Some(BackendState::Healthy) {
            self.vms[vm].target = Some(BackendState::Unhealthy);
            self.check_target(vm);
        }
    }

    fn check_target(&mut self, vm: usize) {
        self.after(HEALTH_CHECKS, move |world| {
            let bastion = world.role(vm) == Role::Bastion;
            let own = &mut world.vms[vm];
            let passes =
                own.runs() && (bastion || own.is_ready()) && own.defect != Some(Defect::FailsHealthCheck);
            if own.target == Some(BackendState::Unhealthy) && passes {
                own.target = Some(BackendState::Healthy);
            }
        });
    }

    /// Starts to take an instance out of its target group, and says how long that takes.
    pub fn deregister(&mut self, vm: usize) -> Ms {
        let (Some(delay), Some(_)) = (self.groups[self.vms[vm].group].balancer, self.vms[vm].target) else {
            return 0;
        };
        if self.vms[vm].target.replace(BackendState::Draining) != Some(BackendState::Draining) {
            let began = self.now;
            self.vms[vm].draining_since = began;
            self.after(delay, move |world| {
                let own = &mut world.vms[vm];
                own.target.take_if(|state| *state == BackendState::Draining && own.draining_since == began);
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
        self.shut_down(vm);
        if self.cloud != CloudKind::Detaches {
            let shrinks = self.vms[vm].ended && self.vms[vm].is_detached();
            if self.cloud == CloudKind::Grows && !shrinks {
                self.recreate(vm);
            }
            self.vms[vm].lifecycle = None;
            return;
        }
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

    fn shut_down(&mut self, vm: usize) {
        (self.vms[vm].power, self.vms[vm].serves) = (Some(Power::ShuttingDown), false);
        self.silence(vm);
        self.after(SHUTDOWN, move |world| {
            let own = &mut world.vms[vm];
            (own.power, own.has_volumes, own.target) = (None, false, None);
        });
        self.after(30 * SECOND, move |world| world.delete_node(vm));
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
        self.refill_by_owner(self.vms[vm].group);
    }

    pub fn refill_by_owner(&mut self, group: usize) {
        if self.cloud == CloudKind::RefillsOnRequest {
            self.after(OWNER_REFILL, move |world| world.refill(group));
        }
    }

    pub fn resize(&mut self, group: usize, target: usize) {
        self.tell(format!("resized {} to {target}", self.groups[group].name));
        let own = &mut self.groups[group];
        own.past_targets.push((self.now, own.target));
        own.target = target;
        self.refill_by_owner(group);
    }

    pub fn pool_name(&self, group: usize) -> String {
        scaling_group_name(&self.groups[group].name, self.groups[group].role, CLUSTER)
    }

    pub fn target_group(&self, group: usize) -> LoadBalancer {
        LoadBalancer::TargetGroup(format!("arn:targetgroup/{}/1", self.groups[group].name))
    }

    fn pool(&self, group: usize) -> ScalingGroup {
        let own = &self.groups[group];
        let members = self.vms.iter().filter(|vm| vm.group == group).filter_map(|vm| {
            let lifecycle = vm.lifecycle?.into();
            Some(Member {
                id: vm.id.clone(),
                lifecycle,
                launch: launch_template(vm.version),
                protected: vm.protected,
            })
        });
        ScalingGroup {
            name: self.pool_name(group),
            group: Some(own.name.as_str().into()),
            role: Some(own.role),
            min: 0,
            max: 100,
            desired: own.target,
            launch: launch_template(CURRENT),
            suspended: own.suspended.clone(),
            balancers: own.balancer.iter().map(|_| self.target_group(group)).collect(),
            members: members.collect(),
            termination_hooks: (own.hook > 0).then(|| "save-logs".into()).into_iter().collect(),
        }
    }

    fn list_groups(&self) -> Vec<(usize, Vec<Listed>)> {
        let list = |index: usize| {
            let vm = &self.vms[index];
            let (power, has_surge) = (vm.power?, vm.is_detached());
            let standing = match power {
                Power::ShuttingDown => Standing::Leaving,
                _ if has_surge => Standing::Detached,
                Power::Pending => Standing::Starting,
                _ => Standing::InService,
            };
            Some(Listed { vm: index, standing, power, version: vm.version, has_surge })
        };
        let groups = self.groups.iter().enumerate();
        groups
            .map(|(index, group)| (group.target, self.members(index).into_iter().filter_map(list).collect()))
            .collect()
    }

    pub fn publish_cloud(&mut self) {
        let pooled = (0..self.groups.len()).filter(|group| !self.groups[*group].karpenter);
        let pools = pooled.map(|group| self.pool(group)).collect();
        let machines = self.vms.iter().filter_map(|vm| {
            Some(Ec2Instance {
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
                .map(move |port| (vm.group, Backend { state, id: vm.id.clone(), port: Some(*port) }))
        });
        let targets = targets.collect();
        let at = [(); 3].map(|()| self.shows_at(self.delays.cloud));
        let listing = if self.cloud == CloudKind::Detaches { Vec::new() } else { self.list_groups() };
        self.listing.publish(at[0], listing, PartialEq::eq);
        self.pools.publish(at[0], pools, PartialEq::eq);
        self.machines.publish(at[1], machines, PartialEq::eq);
        self.targets.publish(at[2], targets, PartialEq::eq);
    }
}

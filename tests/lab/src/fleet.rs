//! The state of each machine: whether it has booted, what is broken, and whether its etcd member serves.
//!
//! The kubelets report this state to the API server; the front and the recorder read it directly.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::Value;
use tokio::sync::Notify;

use crate::builder::{KopsTraits, Shape};
use crate::front::Switch;
use crate::{Locked, Machine, Power, Role, Timing};

/// How an etcd member is broken. Either way it does not serve, and its node's `/readyz` answers 500.
/// In a real quorum its process is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EtcdFault {
    /// The node's kube-apiserver pod is unready.
    Visible,
    /// Every pod on the node stays Ready.
    Hidden,
}

/// Breaks and repairs the machines. The API server learns of a change a moment later.
///
/// On [real nodes](crate::Builder::real_nodes) it can kill a kubelet and keep an instance from joining.
/// The other faults need simulated kubelets, and panic there.
#[derive(Clone)]
pub struct Fleet {
    state: Arc<Mutex<State>>,
    switch: Switch,
    shape: Shape,
    pub(crate) timing: Timing,
    pub(crate) kops_traits: KopsTraits,
}

#[derive(Default)]
struct State {
    hosts: BTreeMap<String, Host>,
    /// Faults of instances that have not been listed yet.
    early_faults: BTreeMap<String, Faults>,
    groups_that_cannot_join: BTreeSet<String>,
    image_volume_fault: Option<EtcdFault>,
    image: Image,
    /// The kubelet that a group's next instance gets, if it is not the lab's own version.
    next_kubelets: BTreeMap<String, String>,
    /// What each instance loaded at boot, by instance and etcd cluster.
    manifests: BTreeMap<(String, String), String>,
}

/// What is wrong with the machines that are launched after the lab began.
#[derive(Clone, Default)]
pub(crate) struct Image {
    pub stuck_taint: Option<Value>,
    /// Why an app's containers wait, by the label `app`.
    pub failing_apps: BTreeMap<String, String>,
}

#[derive(Clone, Default)]
pub(crate) struct Faults {
    pub unready: bool,
    pub dead: bool,
    cannot_join: bool,
    etcd: Option<EtcdFault>,
    pub dropped: BTreeSet<String>,
}

#[derive(Clone)]
pub(crate) struct Host {
    pub machine: Machine,
    pub faults: Faults,
    pub joined: bool,
    /// Whether an earlier machine had its name. Only their addresses tell the two apart.
    pub is_namesake: bool,
    /// The version that its kubelet reports, if it is not the lab's own.
    pub kubelet: Option<String>,
    /// Wakes the kubelet after each change that concerns it.
    pub wakeup: Arc<Notify>,
    arrival: usize,
    running_since: Option<Instant>,
    holding_volumes_since: Option<Instant>,
    member_started: bool,
    /// Whether its real API server answers through its real etcd. True where they are simulated.
    answers: bool,
    /// The same, as a readiness probe sees it, which is slow to fail.
    passes_probe: bool,
}

impl Host {
    pub fn is_gone(&self) -> bool {
        self.machine.power > Power::Running
    }

    /// What the probes of its kube-apiserver pod say.
    pub fn api_server_looks_ready(&self) -> bool {
        self.member_runs()
            && match self.faults.etcd {
                None => self.passes_probe,
                Some(EtcdFault::Hidden) => true,
                Some(EtcdFault::Visible) => false,
            }
    }

    pub fn serves(&self) -> bool {
        self.runs_etcd() && self.runs_api_server() && self.answers
    }

    /// Whether it runs, and has its group's etcd volumes.
    pub fn holds_volumes(&self) -> bool {
        self.member_started && !self.is_gone()
    }

    pub fn runs_etcd(&self) -> bool {
        self.member_runs() && self.faults.etcd.is_none()
    }

    pub fn runs_api_server(&self) -> bool {
        self.holds_volumes() && !self.faults.dropped.contains("kube-apiserver")
    }

    fn member_runs(&self) -> bool {
        self.holds_volumes() && !self.faults.dropped.contains("etcd-manager-main")
    }
}

impl Fleet {
    /// Makes a Node and its pods report not Ready, or Ready again. Its kubelet keeps working.
    pub fn set_unready(&self, node: &str, unready: bool) {
        self.require_simulated_kubelets();
        self.fault(node, |faults| faults.unready = unready);
    }

    /// Kills or revives a kubelet. A dead one renews no Lease and writes no status, and its deleted pods
    /// stay Terminating. The Node turns `Unknown` after [`Timing::node_grace`].
    pub fn set_kubelet_dead(&self, node: &str, dead: bool) {
        self.fault(node, |faults| faults.dead = dead);
    }

    /// Keeps an instance that has no Node yet from joining, or lets it. For one that a lab starts with,
    /// see [`Builder::never_joined`](crate::Builder::never_joined).
    pub fn block_from_joining(&self, id: &str, cannot_join: bool) {
        self.fault(id, |faults| faults.cannot_join = cannot_join);
    }

    /// Keeps every new instance of an instance group from joining, or lets them, waiting ones too.
    pub fn block_group_from_joining(&self, group: &str, cannot_join: bool) {
        self.change(|state| set_member(&mut state.groups_that_cannot_join, group, cannot_join));
    }

    /// Makes the instances that a group launches from now on report this Kubernetes version, such as `1.35.0`.
    pub fn set_kubelet_of_new_nodes(&self, group: &str, version: &str) {
        self.require_simulated_kubelets();
        self.state.locked().next_kubelets.insert(group.into(), version.into());
    }

    /// Makes new Nodes register with a taint that nothing lifts, as when a driver's agent fails on their
    /// image: `json!({"key": "example.com/not-ready", "effect": "NoExecute"})`. `None` lifts it again.
    pub fn set_stuck_taint_of_new_nodes(&self, taint: Option<Value>) {
        self.change_image(|image| image.stuck_taint = taint);
    }

    /// Makes the pods labelled `app=<app>` wait with a reason, such as `CrashLoopBackOff`, on every Node
    /// that the lab did not start with. `None` repairs them.
    pub fn set_failure_on_new_nodes(&self, app: &str, reason: Option<&str>) {
        self.change_image(|image| match reason {
            Some(reason) => _ = image.failing_apps.insert(app.into(), reason.into()),
            None => _ = image.failing_apps.remove(app),
        });
    }

    /// Breaks the etcd member on a control-plane node, or with `None` repairs it.
    pub fn set_etcd_fault(&self, node: &str, fault: Option<EtcdFault>) {
        self.require_simulated_kubelets();
        self.fault(node, |faults| faults.etcd = fault);
    }

    /// Gives this fault to every instance that boots with image volumes from now on; `None` stops that.
    pub fn set_etcd_fault_of_image_volumes(&self, fault: Option<EtcdFault>) {
        self.require_simulated_kubelets();
        self.change(|state| state.image_volume_fault = fault);
    }

    /// The manifest that a node loaded at boot. See [`Builder::etcd_manifests`](crate::Builder::etcd_manifests).
    pub fn manifest(&self, node: &str, etcd: &str) -> Option<String> {
        self.state.locked().manifests.get(&(node.into(), etcd.into())).cloned()
    }

    pub(crate) fn load_manifest(&self, node: &str, etcd: &str, text: String, has_image_volumes: bool) {
        if has_image_volumes {
            let fault = self.state.locked().image_volume_fault;
            self.fault(node, |faults| faults.etcd = faults.etcd.or(fault));
        }
        self.state.locked().manifests.entry((node.into(), etcd.into())).or_insert(text);
    }

    /// Removes a static pod, such as `kube-scheduler`, from a node, or puts it back.
    /// Without `etcd-manager-main` or `kube-apiserver` the node's member does not serve.
    pub fn drop_static_pod(&self, node: &str, app: &str, dropped: bool) {
        self.require_simulated_kubelets();
        self.fault(node, |faults| set_member(&mut faults.dropped, app, dropped));
    }

    /// Whether the etcd member on this node serves.
    pub fn serves(&self, node: &str) -> bool {
        self.host(node).is_some_and(|host| host.serves())
    }

    /// The control-plane groups whose etcd member does not serve.
    pub fn members_down(&self) -> Vec<String> {
        let members = self.state.locked().members();
        members.into_iter().filter(|(_, serves)| !serves).map(|(group, _)| group).collect()
    }

    pub(crate) fn new(timing: Timing, kops_traits: KopsTraits, switch: Switch, shape: Shape) -> Self {
        Self { state: Arc::default(), switch, shape, timing, kops_traits }
    }

    #[track_caller]
    fn require_simulated_kubelets(&self) {
        assert!(self.shape != Shape::RealNodes, "this fault cannot be given to real nodes");
    }

    /// Records what was measured of the real member on an instance.
    pub(crate) fn set_measured(&self, id: &str, answers: bool, passes_probe: bool) {
        self.change(|state| {
            let Some(host) = state.hosts.get_mut(id) else { return };
            if (host.answers, host.passes_probe) != (answers, passes_probe) {
                (host.answers, host.passes_probe) = (answers, passes_probe);
                host.wakeup.notify_one();
            }
        });
    }

    pub(crate) fn image_of(&self, machine: &Machine) -> Image {
        if machine.seeded { Image::default() } else { self.state.locked().image.clone() }
    }

    fn change_image(&self, edit: impl FnOnce(&mut Image)) {
        self.require_simulated_kubelets();
        let mut state = self.state.locked();
        edit(&mut state.image);
        state.hosts.values().for_each(|host| host.wakeup.notify_one());
    }

    pub(crate) fn host(&self, id: &str) -> Option<Host> {
        self.state.locked().hosts.get(id).cloned()
    }

    pub(crate) fn hosts(&self) -> Vec<Host> {
        self.state.locked().hosts.values().cloned().collect()
    }

    pub(crate) fn wake_kubelet(&self, id: &str) {
        if let Some(host) = self.state.locked().hosts.get(id) {
            host.wakeup.notify_one();
        }
    }

    /// Stops a machine now, without waiting for the next listing.
    pub(crate) fn power_off(&self, id: &str) {
        self.change(|state| {
            if let Some(host) = state.hosts.get_mut(id) {
                self.set_power(host, Power::ShuttingDown);
            }
        });
    }

    /// Updates the hosts from the cloud's list of machines, and returns the ids that are new.
    pub(crate) fn sync(&self, machines: &[Machine]) -> Vec<String> {
        let mut new = Vec::new();
        self.change(|state| {
            for machine in machines.iter().filter(|machine| machine.role != Role::Bastion) {
                let known = state.hosts.get_mut(&machine.id);
                if known.as_ref().is_none_or(|host| host.machine.address != machine.address) {
                    known.into_iter().for_each(|host| self.set_power(host, Power::Terminated));
                    state.add(machine, self.shape);
                    new.push(machine.id.clone());
                }
            }
            let listed: BTreeMap<_, _> = machines.iter().map(|machine| (&machine.id, machine)).collect();
            for (id, host) in &mut state.hosts {
                // A warm instance stops counting as seeded when it starts, so that it gets the boot delay.
                host.machine.seeded &= listed.get(id).is_some_and(|machine| machine.seeded);
                self.set_power(host, listed.get(id).map_or(Power::Terminated, |machine| machine.power));
            }
        });
        new
    }

    fn set_power(&self, host: &mut Host, power: Power) {
        if power <= host.machine.power {
            return;
        }
        let ran_api_server = host.machine.power == Power::Running && host.machine.role != Role::Node;
        if ran_api_server && self.shape != Shape::RealQuorum {
            self.switch.cut();
        }
        host.machine.power = power;
        host.wakeup.notify_one();
    }

    fn fault(&self, id: &str, edit: impl FnOnce(&mut Faults)) {
        self.change(|state| match state.hosts.get_mut(id) {
            Some(host) => edit(&mut host.faults),
            None => edit(state.early_faults.entry(id.into()).or_default()),
        });
        self.wake_kubelet(id);
    }

    fn change(&self, edit: impl FnOnce(&mut State)) {
        let mut state = self.state.locked();
        edit(&mut state);
        state.advance(&self.timing);
        if self.shape != Shape::RealQuorum {
            let members = state.members();
            self.switch.set_quorum(members.values().filter(|&&serves| serves).count() * 2 > members.len());
        }
    }
}

impl State {
    fn add(&mut self, machine: &Machine, shape: Shape) {
        let is_measured = shape != Shape::Simulated && machine.role == Role::ControlPlane;
        self.manifests.retain(|(id, _), _| *id != machine.id || !self.hosts.contains_key(id));
        let faults = self.early_faults.remove(&machine.id).unwrap_or_default();
        let host = Host {
            machine: machine.clone(),
            faults,
            joined: false,
            is_namesake: self.hosts.contains_key(&machine.id),
            kubelet: self.next_kubelets.get(&machine.group).cloned(),
            wakeup: Arc::default(),
            arrival: self.hosts.len(),
            running_since: None,
            holding_volumes_since: None,
            member_started: false,
            answers: !is_measured,
            passes_probe: !is_measured,
        };
        self.hosts.insert(machine.id.clone(), host);
    }

    fn control_plane(&self) -> impl Iterator<Item = &Host> {
        self.hosts.values().filter(|host| host.machine.role == Role::ControlPlane)
    }

    /// Whether each control-plane group's member serves.
    fn members(&self) -> BTreeMap<String, bool> {
        let mut members = BTreeMap::new();
        for host in self.control_plane() {
            *members.entry(host.machine.group.clone()).or_default() |= host.serves();
        }
        members
    }

    fn advance(&mut self, timing: &Timing) {
        let unterminated: Vec<_> = (self.control_plane())
            .filter(|host| host.machine.power != Power::Terminated)
            .map(|host| (host.machine.group.clone(), host.arrival))
            .collect();
        for host in self.hosts.values_mut().filter(|host| host.machine.power == Power::Running) {
            let Machine { group, seeded, .. } = &host.machine;
            let before = (host.joined, host.member_started);
            let booted = host.running_since.get_or_insert_with(Instant::now).elapsed() >= timing.boot;
            host.joined |= (*seeded || booted)
                && !host.faults.cannot_join
                && !self.groups_that_cannot_join.contains(group);
            let has_predecessor =
                unterminated.iter().any(|(of, arrival)| of == group && *arrival < host.arrival);
            if host.joined && host.machine.role != Role::Node && !has_predecessor {
                let held_for = host.holding_volumes_since.get_or_insert_with(Instant::now).elapsed();
                host.member_started |= *seeded || held_for >= timing.member_start;
            }
            if before != (host.joined, host.member_started) {
                host.wakeup.notify_one();
            }
        }
    }
}

fn set_member(set: &mut BTreeSet<String>, name: &str, is_member: bool) {
    if is_member {
        set.insert(name.into());
    } else {
        set.remove(name);
    }
}

//! How the simulated Kubernetes behaves: kubelets, controllers, the scheduler and eviction.

use std::sync::Arc;

use kops_model::{
    Fault, FaultKind, KubeView, Role,
    budget::{Budget, BudgetStatus, Selector},
    fixture,
    node::{Node, Taint},
    pod::{Critical, Eviction, Phase, Pod, PodTemplate, Workload},
};

use crate::world::{App, Defect, LivePod, MINUTE, Ms, SECOND, World, timestamp};

pub const RECORD: &str = "kops-plugins/marks";
pub const TAINT: &str = "kops.k8s.io/scheduled-for-update";
pub const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const NO_SCALE_DOWN: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
pub const NEEDS_UPDATE: &str = "kops.k8s.io/needs-update";
pub const CORDON: &str = "cordon";
pub const OTHER_TAINT: &str = "example.com/maintenance";
/// How long after its Node a network pod becomes ready.
pub const NETWORK_START: Ms = 2 * SECOND;
/// The taint that a new Node has until its network pod is ready.
const START_UP_TAINT: &str = "node.cilium.io/agent-not-ready";
/// How long a silent kubelet's Node stays Ready.
pub const NODE_GRACE: Ms = 10 * SECOND;

/// Whether `node` has one of the marks above.
pub fn bears(node: &Node, mark: &str) -> bool {
    mark == CORDON && node.unschedulable
        || node.taints.iter().any(|taint| taint.key == mark)
        || node.labels.contains_key(mark)
        || node.annotations.contains_key(mark)
}

impl World {
    pub fn api_is_up(&self) -> bool {
        let members = self.groups.iter().filter(|group| group.role == Role::ControlPlane).count();
        self.now >= self.faults.api_down_until && self.vms.iter().filter(|vm| vm.serves).count() > members / 2
    }

    pub fn edit_node(&mut self, vm: usize, change: impl FnOnce(&mut Node)) {
        let version = self.serial().to_string();
        if let Some(node) = self.vms[vm].node.as_mut().map(Arc::make_mut) {
            change(node);
            node.resource_version = version;
        }
    }

    pub fn annotate(&mut self, vm: usize) {
        self.edit_node(vm, |node| _ = node.annotations.insert(NEEDS_UPDATE.into(), String::new()));
    }

    /// Someone other than a roll sets a mark, unless it is there already.
    pub fn mark(&mut self, vm: usize, mark: &'static str) {
        if self.vms[vm].node.as_ref().is_none_or(|node| bears(node, mark)) {
            return;
        }
        self.tell(format!("someone set {mark} on {}", self.vms[vm].id));
        self.vms[vm].foreign_marks.insert(mark);
        if mark == CORDON {
            self.vms[vm].lost_at = Some(self.now);
        }
        self.edit_node(vm, |node| match mark {
            CORDON => node.unschedulable = true,
            EXCLUDE => _ = node.labels.insert(mark.into(), String::new()),
            NO_SCALE_DOWN => _ = node.annotations.insert(mark.into(), "true".into()),
            _ => node.taints.push(Taint {
                key: mark.into(),
                effect: "PreferNoSchedule".into(),
                ..Taint::default()
            }),
        });
    }

    pub fn join(&mut self, vm: usize, settled: bool) {
        let (name, role) = (self.vms[vm].name.clone(), self.role(vm));
        if role == Role::Bastion {
            return;
        }
        let fresh = fixture::node(&name, &self.groups[self.vms[vm].group].name, role);
        let own = &mut self.vms[vm];
        if std::mem::take(&mut own.has_leftover_node) {
            // The kubelet takes over the Node with all its marks, and none of the old pods is running.
            own.silent_since = None;
            self.pods.retain(|pod| pod.vm != Some(vm));
        }
        let own = &mut self.vms[vm];
        own.node.get_or_insert_with(|| Node { uid: own.id.to_string(), ..fresh }.into());
        self.edit_node(vm, |node| {
            node.conditions[0].status = "True".into();
            node.volumes.clear();
        });
        let network = App { kind: "DaemonSet", critical: true, ..App::new("network", 0) };
        let uid = format!("network-{}", self.vms[vm].id);
        let mut pods =
            vec![Pod { ready: settled, traits: traits(&network), ..fixture::pod("", &uid, &name) }];
        if role == Role::ControlPlane {
            pods.extend(fixture::STATIC_PODS.map(|app| fixture::static_pod(app, &name)));
        }
        self.pods.extend(pods.into_iter().map(|pod| LivePod {
            pod: pod.into(),
            app: None,
            vm: Some(vm),
            first_crash: None,
        }));
        if settled {
            return;
        }
        self.start_pod(uid, NETWORK_START);
        self.taint(vm, START_UP_TAINT);
        self.after(NETWORK_START, move |world| {
            world.edit_node(vm, |node| node.taints.retain(|taint| taint.key != START_UP_TAINT));
        });
        if let Some(key) = self.groups[self.vms[vm].group].spec_taint {
            self.taint(vm, key);
        }
        if let Some(Defect::Taint(key)) = self.vms[vm].defect {
            self.taint(vm, key);
        }
    }

    /// Workloads tolerate a taint whose key begins with `team`, and no other.
    pub fn taint(&mut self, vm: usize, key: &str) {
        let taint = Taint { key: key.into(), effect: "NoSchedule".into(), ..Taint::default() };
        self.edit_node(vm, |node| node.taints.push(taint));
    }

    /// The kubelet stops for good, and the node controller reacts in its own time.
    pub fn silence(&mut self, vm: usize) {
        self.vms[vm].silent_since.get_or_insert(self.now);
        self.after(NODE_GRACE, move |world| {
            let host = world.host_of(&world.vms[vm].name.clone());
            if world.vms[host].silent_since.is_some() {
                world.set_ready(host, "Unknown");
            }
        });
        self.after(5 * MINUTE, move |world| {
            let stranded = world.pods.iter_mut().filter(|pod| pod.vm == Some(vm) && pod.app.is_some());
            stranded.for_each(|pod| Arc::make_mut(&mut pod.pod).terminating = true);
        });
    }

    pub fn set_ready(&mut self, vm: usize, status: &str) {
        self.edit_node(vm, |node| node.conditions[0].status = status.into());
        for pod in self.pods.iter_mut().filter(|pod| pod.vm == Some(vm)) {
            Arc::make_mut(&mut pod.pod).ready = status == "True";
        }
    }

    /// A pod that is stopping fails its readiness probe.
    pub fn set_pods_unready(&mut self, app: usize) {
        let stopping = self.pods.iter_mut().filter(|pod| pod.app == Some(app) && pod.pod.terminating);
        stopping.for_each(|pod| Arc::make_mut(&mut pod.pod).ready = false);
        self.settle();
    }

    /// The operator cordons the nodes that have a defect, and deletes their pods.
    pub fn empty_bad_nodes(&mut self) {
        for vm in (0..self.vms.len()).filter(|vm| self.vms[*vm].defect.is_some()).collect::<Vec<_>>() {
            self.mark(vm, CORDON);
            self.pods.retain(|pod| pod.vm != Some(vm) || pod.app.is_none());
        }
        self.settle();
    }

    /// A node that has worked so far begins to crash its applications' pods.
    pub fn crash_pods_on(&mut self, vm: usize) {
        self.vms[vm].defect = Some(Defect::PodsCrash);
        let pods = self.pods.iter().filter(|pod| pod.vm == Some(vm) && pod.app.is_some());
        let uids: Vec<_> = pods.map(|pod| pod.pod.uid.clone()).collect();
        uids.into_iter().for_each(|uid| self.start_pod(uid, 0));
    }

    /// The operator grants the right to list budgets.
    pub fn show_budgets(&mut self) {
        self.budgets_hidden = false;
        self.cache = Default::default();
        self.settle();
    }

    /// Gives the Node of `old`, if it still has one, to the machine that has its name now.
    pub fn hand_over_node(&mut self, old: usize, new: usize) {
        let Some(node) = self.vms[old].node.take() else { return };
        self.strike("leftover Node");
        let (silent_since, foreign_marks) = (self.vms[old].silent_since, self.vms[old].foreign_marks.clone());
        let own = &mut self.vms[new];
        (own.node, own.has_leftover_node, own.silent_since, own.foreign_marks) =
            (Some(node), true, silent_since, foreign_marks);
        self.pods.iter_mut().filter(|pod| pod.vm == Some(old)).for_each(|pod| pod.vm = Some(new));
        // Whoever cordoned the old machine has no reason to keep the new one so.
        if self.vms[new].foreign_marks.remove(CORDON) {
            self.edit_node(new, |node| node.unschedulable = false);
        }
    }

    pub fn delete_node(&mut self, vm: usize) {
        self.vms[vm].node = None;
        self.pods.retain(|pod| pod.vm != Some(vm));
    }

    /// Adds a workload whose pods are running already, and returns its index.
    pub fn add_app(&mut self, app: App) -> usize {
        let (index, broken) = (self.apps.len(), app.broken);
        self.apps.push(app);
        self.run_workloads();
        for pod in self.pods.iter_mut().filter(|pod| pod.app == Some(index)) {
            let (ready, pod) = (pod.vm.is_some() && !broken, Arc::make_mut(&mut pod.pod));
            (pod.ready, pod.created) = (ready, timestamp(-60 * MINUTE));
            pod.unready_containers = Vec::from_iter(broken.then(|| "main".into()));
        }
        self.apps[index].fewest_ready = self.apps[index].replicas;
        index
    }

    fn start_pod(&mut self, uid: String, delay: Ms) {
        self.after(delay, move |world| {
            let Some(pod) = world.pods.iter_mut().find(|pod| pod.pod.uid == uid) else { return };
            let host = &world.vms[pod.vm.unwrap()];
            let defect = match pod.app {
                Some(app) if world.apps[app].broken => Some(Defect::PodsCrash),
                Some(_) => host.defect,
                None => None,
            };
            if host.silent_since.is_some() || defect == Some(Defect::PodsHang) {
                return;
            }
            let crashes =
                defect == Some(Defect::PodsCrash) || defect == Some(Defect::PodsFlap) && pod.pod.ready;
            if crashes {
                pod.first_crash.get_or_insert(world.now);
            }
            let pod = Arc::make_mut(&mut pod.pod);
            (pod.ready, pod.trouble) = (!crashes, crashes.then(|| "CrashLoopBackOff: back-off 20s".into()));
            pod.unready_containers = Vec::from_iter(crashes.then(|| "main".into()));
            if defect == Some(Defect::PodsFlap) {
                world.start_pod(uid, if crashes { 20 * SECOND } else { 2 * SECOND });
            }
        });
    }

    pub fn healthy(&self, app: usize) -> usize {
        self.pods.iter().filter(|pod| pod.app == Some(app) && pod.pod.ready && !pod.pod.terminating).count()
    }

    pub fn run_workloads(&mut self) {
        for app in 0..self.apps.len() {
            let (name, kind) = (self.apps[app].name, self.apps[app].kind);
            self.apps[app].fewest_ready = self.apps[app].fewest_ready.min(self.healthy(app));
            // A StatefulSet replaces a pod only once it is gone.
            let counts =
                |pod: &&LivePod| pod.app == Some(app) && (kind == "StatefulSet" || !pod.pod.terminating);
            for _ in self.pods.iter().filter(counts).count()..self.apps[app].replicas {
                let uid = format!("{name}-{}", self.serial());
                let pod = Pod {
                    name: uid.clone(),
                    uid,
                    created: timestamp(self.now),
                    traits: traits(&self.apps[app]),
                    unschedulable: true,
                    trouble: Some("Insufficient cpu".into()),
                    ..Pod::default()
                };
                self.pods.push(LivePod { pod: pod.into(), app: Some(app), vm: None, first_crash: None });
            }
        }
        for index in 0..self.pods.len() {
            if let LivePod { app: Some(app), vm: None, .. } = self.pods[index] {
                self.schedule(index, app);
            }
        }
    }

    /// Prefers workers, then untainted nodes, then empty ones.
    fn schedule(&mut self, index: usize, app: usize) {
        let own = self.apps[app].clone();
        let load = |vm| self.pods.iter().filter(|pod| pod.vm == Some(vm) && pod.app.is_some()).count();
        let replicas = |vm| self.pods.iter().filter(|pod| pod.vm == Some(vm) && pod.app == Some(app)).count();
        let fits = |vm: &usize| {
            let host = &self.vms[*vm];
            if let Some(pinned) = own.pinned_to {
                return host.name == self.vms[pinned].name && host.node.is_some();
            }
            host.is_ready()
                && host.runs()
                && host.defect != Some(Defect::TooSmall)
                && (own.tolerates_cordon || !host.is_cordoned() && !host.is_tainted())
                && own.group.is_none_or(|group| group == host.group)
                && (own.group.is_none() || replicas(*vm) < self.groups[host.group].slots)
        };
        let tainted = |vm: usize| !own.tolerates_cordon && bears(self.vms[vm].node.as_ref().unwrap(), TAINT);
        let best = (0..self.vms.len())
            .filter(fits)
            .min_by_key(|vm| (self.role(*vm) != Role::Node, tainted(*vm), load(*vm)));
        let Some(vm) = best else {
            // A pod that names a Node which is gone has a node all the same, and stays pending.
            if let (Some(gone), None) = (own.pinned_to, &self.pods[index].pod.node) {
                let pod = Arc::make_mut(&mut self.pods[index].pod);
                (pod.node, pod.unschedulable, pod.trouble) =
                    (Some(self.vms[gone].name.as_str().into()), false, None);
            }
            return;
        };
        self.pods[index].vm = Some(vm);
        let pod = Arc::make_mut(&mut self.pods[index].pod);
        pod.node = Some(self.vms[vm].name.as_str().into());
        (pod.phase, pod.unschedulable, pod.trouble) = (Phase::Running, false, None);
        let uid = pod.uid.clone();
        if own.volume.is_some() {
            self.edit_node(vm, |node| node.volumes.push(uid.clone()));
        }
        self.start_pod(uid, own.start);
    }

    pub fn evict(&mut self, uid: &str, dry_run: bool) -> Result<Eviction, Fault> {
        let Some(index) = self.pods.iter().position(|pod| pod.pod.uid == uid) else {
            return Ok(Eviction::Gone);
        };
        let LivePod { pod, app, vm, .. } = &self.pods[index];
        let (app, vm) = (app.expect("a pod that belongs to its node was evicted"), vm.unwrap());
        if self.now < *self.apps[app].first_eviction.get_or_insert(self.now) + self.apps[app].webhook_delay {
            return Ok(Eviction::Refused("admission webhook denied the request".into()));
        }
        match self.apps[app].budgets[..] {
            _ if pod.terminating => return Ok(Eviction::Accepted),
            [least] if self.healthy(app) < least + usize::from(pod.ready) => {
                return Ok(Eviction::Refused("it would violate the pod's disruption budget".into()));
            }
            [_, _, ..] => {
                return Err(Fault::new(
                    FaultKind::Rejected,
                    format!("evict {uid}"),
                    "it has more than one budget",
                ));
            }
            _ => {}
        }
        if dry_run {
            return Ok(Eviction::Accepted);
        }
        if pod.ready {
            // A pod that flaps may have become ready since the rollback saw it.
            let host = &self.vms[vm];
            let gets_traffic = host.target.is_some() && host.silent_since.is_none() && host.defect.is_none();
            let was_starting = timestamp(self.now - MINUTE) < pod.created;
            assert!(
                !(self.is_rolling_back() && gets_traffic && !was_starting),
                "1: {uid} is evicted under traffic"
            );
            self.apps[app].evicted_from.push(vm);
        }
        Arc::make_mut(&mut self.pods[index].pod).terminating = true;
        let (uid, volume) = (uid.to_owned(), self.apps[app].volume);
        self.after(self.apps[app].stop, move |world| {
            if world.vms[vm].silent_since.is_none() {
                world.pods.retain(|pod| pod.pod.uid != uid);
                if let Some(delay) = volume {
                    world.after(delay, move |world| {
                        world.edit_node(vm, |node| node.volumes.retain(|v| *v != uid))
                    });
                }
            }
        });
        Ok(Eviction::Accepted)
    }

    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.vms.iter().filter_map(|vm| vm.node.clone()).collect()
    }

    fn budget(&self, app: usize, n: usize) -> Arc<Budget> {
        let own = &self.apps[app];
        let (healthy, least) = (self.healthy(app) as i32, own.budgets[n] as i32);
        let mut selector = Selector::default();
        selector.match_labels.insert("app".into(), own.name.into());
        Arc::new(Budget {
            namespace: "default".into(),
            name: format!("{}-budget-{n}", own.name),
            selector: Some(selector),
            always_allow_unready: false,
            status: Some(BudgetStatus {
                disruptions_allowed: (healthy - least).max(0),
                current_healthy: healthy,
                desired_healthy: least,
                expected_pods: own.replicas as i32,
            }),
        })
    }

    pub fn publish_cluster(&mut self) {
        // With the proxy closed, the API server pod's readiness is all that tells of its etcd member.
        for pod in
            self.pods.iter_mut().filter(|pod| self.proxy_closed && pod.pod.name.starts_with("kube-api"))
        {
            let serves = self.vms[pod.vm.unwrap()].serves;
            if pod.pod.ready != serves {
                Arc::make_mut(&mut pod.pod).ready = serves;
            }
        }
        let budgets =
            (0..self.apps.len()).flat_map(|app| (0..self.apps[app].budgets.len()).map(move |n| (app, n)));
        let view = KubeView {
            nodes: self.nodes(),
            pods: self.pods.iter().map(|pod| pod.pod.clone()).collect(),
            budgets: (!self.budgets_hidden).then(|| budgets.map(|(app, n)| self.budget(app, n)).collect()),
            ..KubeView::default()
        };
        let at = self.shows_at(self.delays.cache);
        self.cache.publish(at, view, |a, b| same(&a.nodes, &b.nodes) && same(&a.pods, &b.pods));
    }
}

fn same<T>(a: &[Arc<T>], b: &[Arc<T>]) -> bool {
    a.iter().map(Arc::as_ptr).eq(b.iter().map(Arc::as_ptr))
}

fn traits(app: &App) -> Arc<PodTemplate> {
    Arc::new(PodTemplate {
        namespace: "default".into(),
        labels: [("app".into(), app.name.into())].into(),
        owner: Some(Workload { kind: app.kind.into(), namespace: "default".into(), name: app.name.into() }),
        critical: app.critical.then_some(Critical::Cluster),
        claims: app.volume.is_some(),
        tolerates_cordon: app.tolerates_cordon,
        ..PodTemplate::default()
    })
}

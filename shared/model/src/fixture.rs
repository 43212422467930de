//! Builds healthy clusters by hand, for the tests of the crates that check and plan.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    KubeView, Probe, Role, Standing,
    cloud::{Capabilities, Fleet, FleetGroup, Machine, Membership, Outdated, Pool, Surge},
    node::{Condition, GROUP_LABEL, Node},
    pod::{Critical, Phase, Pod, PodTemplate, Workload},
    snapshot::Snapshot,
    spec::{Cluster, EtcdCluster, EtcdMember, InstanceGroup, Specs},
};

/// The static pods of a control-plane Node.
pub const STATIC_PODS: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "etcd-manager-main"];

/// The three sources of a [`Snapshot`], for a test to change. Instances and their Nodes are named
/// `<group>-<n>`. Methods that look something up panic if it is missing.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Example {
    /// What the state store has.
    pub specs: Specs,
    /// What the cloud has. By default that cloud surges by detaching.
    pub fleet: Fleet,
    /// What Kubernetes has.
    pub kube: KubeView,
}

impl Default for Example {
    fn default() -> Self {
        let mut cluster = Cluster::named("example.k8s.local");
        cluster.spec.etcd_clusters.push(EtcdCluster { name: "main".into(), ..EtcdCluster::default() });
        let capabilities = Capabilities {
            surge: Surge::Detach,
            default_max_surge: 1,
            ..Capabilities::new("scaling group", "the account")
        };
        Self {
            specs: Specs { cluster, groups: Vec::new() },
            fleet: Fleet::new(capabilities, Vec::new()),
            kube: KubeView::default(),
        }
    }
}

/// A ready Node of the instance with the same name.
pub fn node(name: &str, group: &str, role: Role) -> Node {
    Node {
        name: name.into(),
        provider_id: format!("cloud:///zone-a/{name}"),
        labels: [
            (GROUP_LABEL.into(), group.into()),
            (format!("node-role.kubernetes.io/{}", role.lower()), "".into()),
        ]
        .into(),
        conditions: vec![Condition { kind: "Ready".into(), status: "True".into(), ..Condition::default() }],
        ..Node::default()
    }
}

/// A ready pod of the Deployment `app`.
pub fn pod(app: &str, name: &str, node: &str) -> Pod {
    let owner = Workload { kind: "Deployment".into(), namespace: "default".into(), name: app.into() };
    let labels = [("app".into(), app.into())].into();
    let template =
        PodTemplate { namespace: "default".into(), labels, owner: Some(owner), ..PodTemplate::default() };
    Pod {
        name: name.into(),
        uid: name.into(),
        node: Some(node.into()),
        traits: template.into(),
        phase: Phase::Running,
        ready: true,
        ..Pod::default()
    }
}

/// The ready static pod `<app>-<node>`.
pub fn static_pod(app: &str, node: &str) -> Pod {
    let template = PodTemplate {
        namespace: "kube-system".into(),
        labels: [("k8s-app".into(), app.into())].into(),
        critical: Some(Critical::Cluster),
        mirror: true,
        ..PodTemplate::default()
    };
    Pod { traits: template.into(), ..pod(app, &format!("{app}-{node}"), node) }
}

impl Example {
    /// Adds the control-plane groups `cp0`, `cp1` and so on.
    pub fn control_plane(self, count: usize) -> Self {
        (0..count).fold(self, |example, n| example.group(&format!("cp{n}"), Role::ControlPlane, 1))
    }

    /// Adds a group with `size` healthy instances.
    pub fn group(mut self, name: &str, role: Role, size: usize) -> Self {
        let spec = InstanceGroup::named(name.into(), role);
        let mut group = FleetGroup::new(spec.clone(), format!("{name}.{}", self.specs.cluster.name));
        group.pool = Some(Pool { min: size, max: size, desired: size, ..Pool::default() });
        self.fleet.groups.push(group);
        self.specs.groups.push(spec);
        if role == Role::ControlPlane {
            let member = EtcdMember { name: name.into(), instance_group: name.into() };
            self.specs.cluster.spec.etcd_clusters[0].etcd_members.push(member);
        }
        for n in 0..size {
            self.add_instance(name, &format!("{name}-{n}"));
        }
        self
    }

    /// Adds a healthy, up-to-date instance to a group, launched an hour before the snapshot.
    pub fn add_instance(&mut self, group: &str, id: &str) {
        let in_cloud = self.in_cloud(group);
        in_cloud.machines.push(Machine::new(id.into(), Timestamp::UNIX_EPOCH));
        let role = in_cloud.spec.spec.role;
        if role != Role::Bastion {
            self.kube.nodes.push(node(id, group, role).into());
        }
        if role == Role::ControlPlane {
            self.kube.pods.extend(STATIC_PODS.map(|app| static_pod(app, id).into()));
            self.kube.probes.insert(id.into(), Probe::Passed);
        }
    }

    /// Makes every instance that has been added so far outdated.
    pub fn outdated(mut self) -> Self {
        for machine in self.fleet.groups.iter_mut().flat_map(|group| &mut group.machines) {
            machine.outdated = Outdated::Yes("version 1, now 2".into());
        }
        self
    }

    /// What the cloud has of a group.
    pub fn in_cloud(&mut self, group: &str) -> &mut FleetGroup {
        self.fleet.groups.iter_mut().find(|it| it.spec.name.as_str() == group).expect("an example group")
    }

    /// The pool of a group.
    pub fn pool(&mut self, group: &str) -> &mut Pool {
        self.in_cloud(group).pool.as_mut().expect("an example pool")
    }

    /// The machine with this id.
    pub fn machine(&mut self, id: &str) -> &mut Machine {
        let mut machines = self.fleet.groups.iter_mut().flat_map(|group| &mut group.machines);
        machines.find(|machine| machine.id.as_str() == id).expect("an example machine")
    }

    /// The Node with this name.
    pub fn node(&mut self, name: &str) -> &mut Node {
        Arc::make_mut(
            self.kube.nodes.iter_mut().find(|node| node.name.as_str() == name).expect("an example Node"),
        )
    }

    /// The pod with this name.
    pub fn pod(&mut self, name: &str) -> &mut Pod {
        Arc::make_mut(self.kube.pods.iter_mut().find(|pod| pod.name == name).expect("an example pod"))
    }

    /// Sets the status of a Node's `Ready` condition.
    pub fn set_ready(&mut self, name: &str, status: &str) {
        self.node(name).conditions[0].status = status.into();
    }

    /// Removes a Node and its pods.
    pub fn remove_node(&mut self, name: &str) {
        self.kube.nodes.retain(|node| node.name.as_str() != name);
        self.kube.pods.retain(|pod| pod.node != Some(name.into()));
    }

    /// Takes an instance out of its pool, as a surge does.
    pub fn detach(&mut self, id: &str) {
        let machine = self.machine(id);
        machine.standing = Standing::Detached;
        machine.membership = Membership::Unlisted;
        machine.marked_for_surge = true;
    }

    /// The time of [`Self::snapshot`].
    pub fn now() -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_hours(1)
    }

    /// Joins all three sources. As with a real provider, each group gets its spec from the store.
    pub fn snapshot(&self) -> Snapshot {
        let mut fleet = self.fleet.clone();
        for group in &mut fleet.groups {
            if let Some(stored) = self.specs.groups.iter().find(|spec| spec.name == group.spec.name) {
                group.spec = stored.clone();
            }
        }
        Snapshot::new(self.specs.clone().into(), Some(&fleet), Some(self.kube.clone()), Self::now())
    }
}

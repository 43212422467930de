//! Hand-built clusters with the released fleet types. [`crate::fixture`] replaces this module.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{
    Snapshot,
    fleet::{Fleet, Launch, Machine, Member, Pool, Power},
};
pub use crate::fixture::{STATIC_PODS, pod, static_pod};
use crate::{
    KubeView, Probe, Role, fixture,
    node::Node,
    pod::Pod,
    spec::{Cluster, EtcdCluster, EtcdMember, InstanceGroup, Specs},
};

/// The three sources of a [`Snapshot`], open to change. Instances and their Nodes are named `<group>-<n>`.
#[derive(Debug, Clone)]
pub struct Example {
    /// The store.
    pub specs: Specs,
    /// The cloud.
    pub fleet: Fleet,
    /// Kubernetes.
    pub kube: KubeView,
}

impl Default for Example {
    fn default() -> Self {
        let mut cluster = Cluster::named("example.k8s.local");
        cluster.spec.etcd_clusters.push(EtcdCluster { name: "main".into(), ..EtcdCluster::default() });
        Self {
            specs: Specs { cluster, groups: Vec::new() },
            fleet: Fleet::default(),
            kube: KubeView::default(),
        }
    }
}

/// One version of the launch template that every example group uses. They start at 1.
pub fn launch(version: u32) -> Option<Launch> {
    Some(Launch::Template { id: "lt-1".into(), version: version.to_string() })
}

/// A ready Node of the instance with the same name.
pub fn node(name: &str, group: &str, role: Role) -> Node {
    Node { provider_id: format!("aws:///eu-west-1a/{name}"), ..fixture::node(name, group, role) }
}

impl Example {
    /// Adds the control-plane groups `cp0`, `cp1` and so on.
    pub fn control_plane(self, count: usize) -> Self {
        (0..count).fold(self, |example, n| example.group(&format!("cp{n}"), Role::ControlPlane, 1))
    }

    /// Adds a group with `size` healthy instances.
    pub fn group(mut self, name: &str, role: Role, size: usize) -> Self {
        let spec = InstanceGroup::named(name.into(), role);
        self.fleet.pools.push(Pool {
            name: spec.pool_name(&self.specs.cluster.name),
            group: Some(name.into()),
            role: Some(role),
            min: size,
            max: size,
            target: size,
            launch: launch(1),
            ..Pool::default()
        });
        self.specs.groups.push(spec);
        if role == Role::ControlPlane {
            let member = EtcdMember { name: name.into(), instance_group: name.into() };
            self.specs.cluster.spec.etcd_clusters[0].etcd_members.push(member);
        }
        (0..size).for_each(|n| self.add_instance(name, &format!("{name}-{n}")));
        self
    }

    /// Adds a healthy, current instance to a group, launched an hour before the snapshot.
    pub fn add_instance(&mut self, group: &str, id: &str) {
        let pool = self.pool(group);
        let role = pool.role.unwrap_or(Role::Node);
        let launch = pool.launch.clone();
        pool.members.push(Member { id: id.into(), lifecycle: "InService".into(), launch, protected: false });
        self.fleet.machines.push(Machine {
            id: id.into(),
            power: Power::Running,
            launched: Timestamp::UNIX_EPOCH,
            group: Some(group.into()),
            detached_from: None,
            karpenter: false,
        });
        if role != Role::Bastion {
            self.kube.nodes.push(node(id, group, role).into());
        }
        if role == Role::ControlPlane {
            self.kube.pods.extend(STATIC_PODS.map(|app| static_pod(app, id).into()));
            self.kube.probes.insert(id.into(), Probe::Passed);
        }
    }

    /// Moves every group to version 2 of its template.
    pub fn outdated(mut self) -> Self {
        self.fleet.pools.iter_mut().for_each(|pool| pool.launch = launch(2));
        self
    }

    /// A group's pool. Panics if there is none, as do the other accessors.
    pub fn pool(&mut self, group: &str) -> &mut Pool {
        self.fleet.pools.iter_mut().find(|pool| pool.group == Some(group.into())).expect("an example pool")
    }

    /// A pool's record of an instance.
    pub fn member(&mut self, id: &str) -> &mut Member {
        let mut members = self.fleet.pools.iter_mut().flat_map(|pool| &mut pool.members);
        members.find(|member| member.id.as_str() == id).expect("an example member")
    }

    /// A machine.
    pub fn machine(&mut self, id: &str) -> &mut Machine {
        self.fleet.machines.iter_mut().find(|machine| machine.id.as_str() == id).expect("an example machine")
    }

    /// A Node.
    pub fn node(&mut self, name: &str) -> &mut Node {
        Arc::make_mut(
            self.kube.nodes.iter_mut().find(|node| node.name.as_str() == name).expect("an example Node"),
        )
    }

    /// A pod.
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

    /// Tags an instance and takes it out of its pool, as a surge does.
    pub fn detach(&mut self, id: &str) {
        self.machine(id).detached_from = Some("pool".into());
        self.fleet.pools.iter_mut().for_each(|pool| pool.members.retain(|member| member.id.as_str() != id));
    }

    /// The time of [`Self::snapshot`].
    pub fn now() -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_hours(1)
    }

    /// Joins all three sources.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::join(self.specs.clone().into(), Some(&self.fleet), Some(self.kube.clone()), Self::now())
    }
}

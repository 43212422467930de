//! Describes a lab.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;

use crate::aws::{self, GroupSetup};
use crate::clouds::CloudKind;
use crate::machine::Machines;
use crate::{Lab, Machine, Role, or_panic};

/// How long things take. Change a few with `Timing { boot, ..Timing::default() }`.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// From a running instance to a Ready Node. 300 ms by default.
    pub boot: Duration,
    /// From a scheduled pod to a Ready one. 100 ms.
    pub pod_start: Duration,
    /// How long a deleted pod stays Terminating. 100 ms.
    pub pod_stop: Duration,
    /// Until an etcd member serves, once its node has joined and its predecessor has terminated. 200 ms.
    pub member_start: Duration,
    /// From the end of an instance to the deletion of its Node and pods. 500 ms.
    pub node_removal: Duration,
    /// Until a silent Node is `Unknown`. Leases are renewed five times as often. 10 s, since on a busy
    /// machine much less makes healthy Nodes flap.
    pub node_grace: Duration,
    /// The delays of AWS.
    pub aws: aws::Timing,
}

impl Default for Timing {
    fn default() -> Self {
        let ms = Duration::from_millis;
        Self {
            boot: ms(300),
            pod_start: ms(100),
            pod_stop: ms(100),
            member_start: ms(200),
            node_removal: ms(500),
            node_grace: ms(10_000),
            aws: aws::Timing::default(),
        }
    }
}

/// The ways in which a lab is like a cluster that kOps builds. See [`Builder::tidy`].
#[derive(Clone, Copy)]
pub(crate) struct KopsTraits {
    pub group_labels: bool,
    pub startup_taints: Duration,
    pub termination_hooks: bool,
    pub single_replica_add_ons: bool,
    pub slow_detaches: bool,
    pub targets_await_nodes: bool,
    pub lingering_nodes: bool,
    /// Absent on AWS.
    pub cloud: Option<CloudKind>,
}

/// How much of a lab is real, besides one etcd, one API server and the controllers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Simulated,
    RealQuorum,
    RealNodes,
}

/// The description of a lab. It begins as one control-plane node, with no workers and nothing outdated.
pub struct Builder {
    pub(crate) control_plane: usize,
    pub(crate) groups: Vec<GroupSetup>,
    pub(crate) target_groups: Vec<(String, Duration)>,
    pub(crate) never_joined: Vec<String>,
    /// By path in the store.
    pub(crate) rolling_updates: Vec<(String, Value)>,
    pub(crate) outdated: bool,
    pub(crate) local_store: bool,
    pub(crate) etcd_manifests: bool,
    pub(crate) frozen_pods: Option<usize>,
    pub(crate) timing: Timing,
    pub(crate) kops_traits: KopsTraits,
    pub(crate) machines: Option<Machines>,
    pub(crate) shape: Shape,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            control_plane: 1,
            groups: Vec::new(),
            target_groups: Vec::new(),
            never_joined: Vec::new(),
            rolling_updates: Vec::new(),
            outdated: false,
            local_store: false,
            etcd_manifests: false,
            frozen_pods: None,
            timing: Timing::default(),
            kops_traits: KopsTraits {
                group_labels: false,
                startup_taints: Duration::from_millis(500),
                termination_hooks: true,
                single_replica_add_ons: true,
                slow_detaches: true,
                targets_await_nodes: true,
                lingering_nodes: false,
                cloud: None,
            },
            machines: None,
            shape: Shape::Simulated,
        }
    }

    /// This many groups of one node: `control-plane-us-east-1a`, `control-plane-us-east-1b` and so on.
    pub fn control_plane(mut self, nodes: usize) -> Self {
        self.control_plane = nodes;
        self
    }

    /// Three control-plane groups, each with a real etcd member and its own API server. They are killed when
    /// their instance ends, and the next instance starts them again on the old data. Kubelets stay simulated.
    pub fn real_quorum(mut self) -> Self {
        self.shape = Shape::RealQuorum;
        // When etcd's leader dies, a write hangs for 7 s. That must not make healthy Nodes unready.
        self.timing.node_grace = Duration::from_secs(25);
        self.control_plane(3).lingering_nodes()
    }

    /// Boots a real kubelet, containerd and kube-proxy for each instance, and cuts their power when it ends.
    /// Such a lab starts only inside a [sandbox](crate::real_nodes::sandbox).
    ///
    /// A pod needs the image [`APP_IMAGE`](crate::real_nodes::APP_IMAGE). Control-plane nodes run the stored
    /// [etcd manifests](Builder::etcd_manifests), but the cluster's own etcd and API server run beside them.
    /// Each node has the version of its launch template in `/etc/lab/template-version`.
    pub fn real_nodes(mut self) -> Self {
        self.shape = Shape::RealNodes;
        self.etcd_manifests().lingering_nodes()
    }

    /// Adds a group of workers.
    pub fn workers(self, name: &str, size: usize) -> Self {
        self.group(name, Role::Node, size)
    }

    /// Adds a group of any role. Groups take the zones a, b and c in turn.
    pub fn group(mut self, name: &str, role: Role, size: usize) -> Self {
        self.groups.push(setup(name, role, size, self.groups.len() % 3));
        self
    }

    /// Puts a group's instances in the target group `<group>`, which drains for this long.
    pub fn target_group(mut self, group: &str, deregistration_delay: Duration) -> Self {
        self.target_groups.push((group.into(), deregistration_delay));
        self
    }

    /// Keeps the first of a group's [`Lab::instances`], launched a day ago, from ever joining.
    pub fn never_joined(mut self, group: &str) -> Self {
        self.never_joined.push(group.into());
        self
    }

    /// Makes every instance outdated. For one group, see [`Lab::outdate`].
    pub fn outdated(mut self) -> Self {
        self.outdated = true;
        self
    }

    /// The cluster's `rollingUpdate`, such as `json!({"maxSurge": 2})`.
    pub fn rolling_update(mut self, settings: Value) -> Self {
        self.rolling_updates.push(("config".into(), settings));
        self
    }

    /// One group's `rollingUpdate`.
    pub fn group_rolling_update(mut self, group: &str, settings: Value) -> Self {
        self.rolling_updates.push((format!("instancegroup/{group}"), settings));
        self
    }

    /// How long things take.
    pub fn timing(mut self, timing: Timing) -> Self {
        self.timing = timing;
        self
    }

    /// Turns off these traits of a cluster that kOps builds, which a lab has by default:
    /// - Every group has a termination hook of 300 s. A handler completes it once it has drained the Node.
    /// - No Node has the label `kops.k8s.io/instancegroup`.
    /// - New Nodes have start-up taints for a moment.
    /// - `coredns-autoscaler` and `ebs-csi-controller` have one replica each. The latter runs on the control
    ///   plane, tolerates everything and has a budget of `maxUnavailable: 1`.
    /// - A detach takes a while: see [`World::detach_delay`](aws::World::detach_delay).
    /// - A new instance is no healthy target of a load balancer until its Node has joined.
    pub fn tidy(mut self) -> Self {
        self.kops_traits = KopsTraits {
            group_labels: true,
            startup_taints: Duration::ZERO,
            termination_hooks: false,
            single_replica_add_ons: false,
            slow_detaches: false,
            targets_await_nodes: false,
            lingering_nodes: false,
            cloud: self.kops_traits.cloud,
        };
        self
    }

    /// Keeps the Node of a terminated instance, Ready, until [`Timing::node_grace`] has passed. That is what
    /// happens on AWS, where the cloud controller looks only at Nodes that are not Ready. It makes tests
    /// slower, so only a real quorum and real nodes have it by default.
    pub fn lingering_nodes(mut self) -> Self {
        self.kops_traits.lingering_nodes = true;
        self
    }

    /// Labels each Node with `kops.k8s.io/instancegroup`, through `nodeLabels` in its group's spec.
    pub fn group_labels(mut self) -> Self {
        self.kops_traits.group_labels = true;
        self
    }

    /// How long a new Node keeps its start-up taints. 500 ms by default; with zero it has none.
    pub fn startup_taints(mut self, time: Duration) -> Self {
        self.kops_traits.startup_taints = time;
        self
    }

    /// Keeps the state store in a folder instead of the simulated S3.
    pub fn local_store(mut self) -> Self {
        self.local_store = true;
        self
    }

    /// Stores etcd manifests with init containers, a boot configuration that suits image volumes, and
    /// fresh backups. Each control-plane machine loads its manifests as it boots, and its mirror pods show them.
    pub fn etcd_manifests(mut self) -> Self {
        self.etcd_manifests = true;
        self
    }

    /// Runs only etcd and the API server, with healthy Nodes and pods written once: this many on each
    /// worker, of which one is a critical daemon. Nothing reacts to a change, and there is no recorder.
    pub fn frozen(mut self, pods_per_worker: usize) -> Self {
        self.frozen_pods = Some(pods_per_worker);
        self
    }

    /// Runs kubelets on the machines of another cloud, such as moto. `list` is polled, and may block.
    ///
    /// Declare the same groups here, for the store and the recorder, and give commands that cloud's
    /// `AWS_ENDPOINT_URL`. The store moves to a folder. Each machine that ends counts as terminated by a call.
    pub fn machines(mut self, list: impl Fn() -> Vec<Machine> + Send + Sync + 'static) -> Self {
        self.machines = Some(Arc::new(list));
        self.local_store()
    }

    /// Runs the cluster on another cloud than AWS, with that cloud's kind of store. See [`Lab::cloud`].
    ///
    /// A Node is named like its machine. The recorder allows one missing node, since no group surges by default.
    pub fn cloud(mut self, kind: CloudKind) -> Self {
        self.kops_traits.cloud = Some(kind);
        // What matters on GCE is that a Node outlives its machine.
        self.kops_traits.lingering_nodes |= kind == CloudKind::Gce;
        self.local_store = kind != CloudKind::Hetzner;
        self
    }

    /// Waits for a slot, starts the lab and returns once it is healthy. Panics if it cannot.
    ///
    /// In `kube-system` run the critical DaemonSet `kube-proxy`, and `coredns` with 2 replicas and a
    /// budget of 50%. All add-ons have their name as the label `app`.
    pub fn start(self) -> Lab {
        or_panic(self.try_start().context("could not start"))
    }
}

pub(crate) fn zone(index: usize) -> String {
    format!("{}{}", Lab::REGION, ('a'..='z').nth(index).unwrap_or('z'))
}

pub(crate) fn setup(name: &str, role: Role, size: usize, zone_index: usize) -> GroupSetup {
    GroupSetup { zone: zone(zone_index), ..GroupSetup::new(Lab::CLUSTER, name, role, size) }
}

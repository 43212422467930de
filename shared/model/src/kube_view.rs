//! What was read from the Kubernetes API.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    NodeName,
    budget::Budget,
    node::Node,
    pod::{EmptyWorkload, Pod, SystemImage},
};

/// One reading of the Kubernetes API.
#[derive(Debug, Clone, Default)]
pub struct KubeView {
    /// Every Node.
    pub nodes: Vec<Arc<Node>>,
    /// The pods that the reader needs, which may be fewer than all.
    pub pods: Vec<Arc<Pod>>,
    /// Every disruption budget, if they were read.
    pub budgets: Option<Vec<Arc<Budget>>>,
    /// Critical workloads that have no pods.
    pub empty_workloads: Vec<EmptyWorkload>,
    /// The images of the workloads in `kube-system`, if they were read.
    pub system_images: Vec<SystemImage>,
    /// What each control-plane Node's own API server answered.
    pub probes: BTreeMap<NodeName, Probe>,
    /// When each Node whose kubelet is silent last renewed its Lease, where that could be read.
    pub heartbeats: BTreeMap<NodeName, String>,
}

/// The answer of one API server's `/readyz`, asked through the pod proxy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    /// It is ready, so it can read from its etcd member.
    Passed,
    /// It is not ready or did not answer, for this reason.
    Failed(String),
    /// We cannot use the proxy, for this reason.
    Closed(String),
}

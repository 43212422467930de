//! The result of one read of a cluster: the state store, the cloud, and the members' pods.

use std::collections::BTreeMap;

use kops_etcd::{
    manifest::Layout,
    member_health::{self, Down},
    stored::Stored,
};
use kops_model::{
    Fault, GroupName, NodeName, Skipped,
    snapshot::{Instance, Snapshot},
    version::split_image,
};
use serde_json::Value;

pub(crate) struct Reading {
    pub(crate) stored: Stored,
    pub(crate) snapshot: Snapshot,
    /// The reads of the cloud and Kubernetes that failed. If there is any, no member counts as serving.
    pub(crate) errors: Vec<Fault>,
    pub(crate) skipped: Vec<Skipped>,
    pub(crate) pods: LivePods,
}

/// The etcd-manager pod of each group and etcd cluster.
pub(crate) type LivePods = BTreeMap<(GroupName, String), LivePod>;

/// What a member's mirror pod shows of the manifest that its node runs.
#[derive(Debug, Clone)]
pub(crate) struct LivePod {
    pub(crate) node: NodeName,
    pub(crate) layout: Layout,
    pub(crate) manager_image: String,
    /// The images that it has run or mounted. Empty unless the pod is ready.
    pub(crate) images: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum MemberHealth {
    Serving,
    Down(Down),
    /// The reads that would tell have failed.
    Unknown,
}

impl LivePod {
    pub(crate) fn new(node: NodeName, pod: &Value, is_ready: bool) -> Self {
        let strings = |list: &str, pointer: &str| {
            let items = pod["spec"][list].as_array().into_iter().flatten();
            items.filter_map(|item| Some(item.pointer(pointer)?.as_str()?.to_owned())).collect::<Vec<_>>()
        };
        let manager_image = strings("containers", "/image").pop().unwrap_or_default();
        let init_images = strings("initContainers", "/image");
        let volume_images = strings("volumes", "/image/reference");
        // An API server without the `ImageVolume` gate strips image volumes from the mirror pod. A slim
        // etcd-manager has no etcd of its own, so without init containers it must have image volumes.
        let is_slim = split_image(&manager_image).0.ends_with("-slim");
        let layout = if !init_images.is_empty() {
            Layout::InitContainers
        } else if is_slim || !volume_images.is_empty() {
            Layout::ImageVolumes
        } else {
            Layout::Bundled
        };
        let images = if is_ready { [init_images, volume_images].concat() } else { Vec::new() };
        Self { node, layout, manager_image, images }
    }
}

impl Reading {
    /// The etcd-manager pod of the etcd cluster `etcd` in `group`.
    pub(crate) fn pod(&self, group: &GroupName, etcd: &str) -> Option<&LivePod> {
        self.pods.get(&(group.clone(), etcd.to_owned()))
    }

    pub(crate) fn pods_of(&self, group: &GroupName) -> impl Iterator<Item = &LivePod> {
        self.pods.iter().filter(move |((name, _), _)| name == group).map(|(_, pod)| pod)
    }

    pub(crate) fn instances_of(&self, group: &GroupName) -> impl Iterator<Item = &Instance> {
        self.snapshot.group(group).into_iter().flat_map(|group| &group.instances)
    }

    /// Whether an etcd-manager pod of `group` runs without image volumes.
    pub(crate) fn runs_old_layout(&self, group: &GroupName) -> bool {
        self.pods_of(group).any(|pod| pod.layout != Layout::ImageVolumes)
    }

    pub(crate) fn health(&self, group: &GroupName) -> MemberHealth {
        let down = match self.snapshot.group(group) {
            Some(group) => member_health::why_group_down(&self.snapshot, group),
            None => Some(Down::NoInstance),
        };
        match down {
            // The cloud alone can tell that much.
            Some(Down::NoInstance) if self.snapshot.cloud.is_some() => MemberHealth::Down(Down::NoInstance),
            _ if self.snapshot.kube.is_none() => MemberHealth::Unknown,
            Some(down) => MemberHealth::Down(down),
            None if self.errors.is_empty() => MemberHealth::Serving,
            None => MemberHealth::Unknown,
        }
    }
}

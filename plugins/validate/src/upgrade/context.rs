//! What a rule is shown: the specs, the versions, and whatever else could be read.

use serde_json::Value;

use super::{
    field::Field,
    finding::{Hit, Versions},
    input::Documents,
    live::LiveData,
};

/// One upgrade of one cluster.
#[derive(Clone, Copy)]
pub(crate) struct Upgrade<'a> {
    pub(crate) documents: &'a Documents,
    pub(crate) live: &'a LiveData,
    pub(crate) from: &'a Versions,
    pub(crate) to: &'a Versions,
}

impl<'a> Upgrade<'a> {
    /// The minor of the kOps that is to be used.
    pub(crate) fn target_kops(&self) -> u64 {
        self.to.kops.minor()
    }

    /// The minor of the Kubernetes that is to run.
    pub(crate) fn target_kubernetes(&self) -> u64 {
        self.to.kubernetes.minor()
    }

    /// Whether the upgrade goes from below this kOps minor to it or beyond.
    pub(crate) fn crosses_kops(&self, minor: u64) -> bool {
        self.from.kops.minor() < minor && minor <= self.target_kops()
    }

    /// Whether the upgrade goes from below this Kubernetes minor to it or beyond.
    pub(crate) fn crosses_kubernetes(&self, minor: u64) -> bool {
        self.from.kubernetes.minor() < minor && minor <= self.target_kubernetes()
    }

    /// Whether the upgrade is the first to run this Kubernetes minor. A spec may name the new Kubernetes
    /// already, but a kOps below that minor cannot have run it.
    pub(crate) fn first_runs_kubernetes(&self, minor: u64) -> bool {
        self.crosses_kubernetes(minor) || self.crosses_kops(minor) && self.target_kubernetes() >= minor
    }

    /// The whole Cluster object.
    pub(crate) fn cluster(&self) -> Field<'a> {
        Field::new("", Some(&self.documents.cluster))
    }

    /// A field below the cluster's `spec`.
    pub(crate) fn spec(&self, path: &str) -> Field<'a> {
        self.cluster().key("spec").at(path)
    }

    /// Whether the cluster runs on this cloud, such as `aws`.
    pub(crate) fn runs_on(&self, cloud: &str) -> bool {
        let label = self.cluster().at("metadata.labels").key("alpha.kops.k8s.io/cloud");
        if label.is_set() { label.equals(cloud) } else { self.spec("cloudProvider").equals(cloud) }
    }

    /// The command that can roll this cluster: ours, or on another cloud kOps' own.
    pub(crate) fn roll_command(&self) -> &'static str {
        let on_another_cloud = self.spec("cloudProvider").is_set() && !self.runs_on("aws");
        if on_another_cloud { "kops rolling-update cluster" } else { "kubectl kops-rolling-update" }
    }

    /// A hit on the cluster's cloud, if it is this one.
    pub(crate) fn hit_if_cloud(&self, cloud: &str) -> Option<Hit> {
        self.runs_on(cloud).then(|| Hit::new("spec.cloudProvider", cloud))
    }

    /// Whether the cluster finds its control plane by gossip.
    pub(crate) fn uses_gossip(&self) -> bool {
        self.documents.name().trim_end_matches('.').ends_with(".k8s.local")
            && !self.spec("topology.dns.type").equals("None")
    }

    /// Each whole InstanceGroup object.
    pub(crate) fn groups(&self) -> Vec<Field<'a>> {
        let named = |group: &'a Value| {
            Field::new(
                format!("InstanceGroup/{} ", group["metadata"]["name"].as_str().unwrap_or_default()),
                Some(group),
            )
        };
        self.documents.groups.iter().map(named).collect()
    }

    /// Each instance group's `spec`.
    pub(crate) fn group_specs(&self) -> Vec<Field<'a>> {
        self.groups().iter().map(|group| group.key("spec")).collect()
    }

    /// The `spec` of each group with this role.
    pub(crate) fn group_specs_with_role(&self, role: &str) -> Vec<Field<'a>> {
        self.group_specs().into_iter().filter(|spec| spec.key("role").equals(role)).collect()
    }

    /// The `spec` of each control-plane group.
    pub(crate) fn control_plane_specs(&self) -> Vec<Field<'a>> {
        self.group_specs()
            .into_iter()
            .filter(|spec| spec.key("role").equals("Master") || spec.key("role").equals("ControlPlane"))
            .collect()
    }

    /// A field in the cluster's `spec`, then in each group's.
    pub(crate) fn in_cluster_and_groups(&self, path: &str) -> Vec<Field<'a>> {
        [self.spec(path)].into_iter().chain(self.group_specs().iter().map(|spec| spec.at(path))).collect()
    }

    /// A field in every kubelet block: the cluster's two, then each group's.
    pub(crate) fn in_kubelet_configs(&self, path: &str) -> Vec<Field<'a>> {
        let blocks = [self.spec("masterKubelet")].into_iter().chain(self.in_cluster_and_groups("kubelet"));
        blocks.map(|block| block.at(path)).collect()
    }
}

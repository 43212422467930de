//! What a rule is given to check.

use std::iter::once;

use kops_cloud::Cloud;

use super::{check::Purpose, field::Field, hit::Hit, input::Documents, live::LiveData, report::Versions};

/// One cluster going from one pair of kOps and Kubernetes versions to another. This is either the whole
/// upgrade that the user asked about, or one step of its path.
///
/// Only `from` and `to` differ between steps. The specs and the live data are always today's.
#[derive(Clone, Copy)]
pub(crate) struct Upgrade<'a> {
    /// The Cluster and InstanceGroup objects, as the user wrote them, without kOps' defaults.
    pub(crate) documents: &'a Documents,
    pub(crate) live: &'a LiveData,
    pub(crate) from: &'a Versions,
    pub(crate) to: &'a Versions,
    pub(crate) purpose: Purpose,
}

impl<'a> Upgrade<'a> {
    /// The kOps minor after the upgrade.
    pub(crate) fn target_kops(&self) -> u64 {
        self.to.kops.minor()
    }

    /// The Kubernetes minor after the upgrade.
    pub(crate) fn target_kubernetes(&self) -> u64 {
        self.to.kubernetes.minor()
    }

    /// Whether the upgrade starts below this kOps minor and ends at or above it.
    pub(crate) fn crosses_kops(&self, minor: u64) -> bool {
        self.from.kops.minor() < minor && minor <= self.target_kops()
    }

    /// Whether the upgrade starts below this Kubernetes minor and ends at or above it.
    pub(crate) fn crosses_kubernetes(&self, minor: u64) -> bool {
        self.from.kubernetes.minor() < minor && minor <= self.target_kubernetes()
    }

    /// Like [`Self::crosses_kubernetes`], but also true if the user has already put the new version in the
    /// spec. The starting kOps shows that: a kOps below `minor` cannot have run Kubernetes `minor`.
    pub(crate) fn first_runs_kubernetes(&self, minor: u64) -> bool {
        self.crosses_kubernetes(minor) || (self.crosses_kops(minor) && self.target_kubernetes() >= minor)
    }

    /// The whole Cluster object.
    pub(crate) fn cluster(&self) -> Field<'a> {
        Field::new("", Some(&self.documents.cluster))
    }

    /// The field at a dotted path below the Cluster's `spec`.
    pub(crate) fn spec(&self, path: &str) -> Field<'a> {
        self.cluster().key("spec").at(path)
    }

    /// The field at a dotted path in the spec that kOps last applied, with its defaults filled in. It is
    /// unset if that spec was not read.
    pub(crate) fn completed_spec(&self, path: &str) -> Field<'a> {
        Field::new("cluster-completed.spec ", Some(self.live.completed_spec())).at(path)
    }

    /// The name of the cluster's cloud. kOps' cloud label overrides the spec.
    fn cloud(&self) -> Field<'a> {
        let label = self.cluster().at("metadata.labels").key("alpha.kops.k8s.io/cloud");
        label.or(self.spec("cloudProvider"))
    }

    /// Whether the cluster runs on this cloud, such as `openstack`.
    pub(crate) fn runs_on(&self, cloud: &str) -> bool {
        self.cloud().equals(cloud)
    }

    /// A hit on `spec.cloudProvider` if the cluster runs on this cloud, for a change that affects every
    /// cluster there.
    pub(crate) fn hit_if_cloud(&self, cloud: &str) -> Option<Hit> {
        self.runs_on(cloud).then(|| Hit::new("spec.cloudProvider", cloud))
    }

    /// Whether our rolling update works on the cluster's cloud.
    pub(crate) fn can_use_our_roll(&self) -> bool {
        !self.spec("cloudProvider").is_set() || Cloud::supports(&self.cloud().text())
    }

    /// The rolling update command to recommend.
    pub(crate) fn roll_command(&self) -> &'static str {
        if self.can_use_our_roll() { "kubectl kops-rolling-update" } else { "kops rolling-update cluster" }
    }

    /// A group's image. An id is followed by the image's name, if the cloud has told that.
    pub(crate) fn image_of(&self, group_spec: &Field) -> String {
        let image = group_spec.key("image").text();
        match self.live.image_names.get(&image) {
            Some(name) => format!("{image} ({name})"),
            None => image,
        }
    }

    /// A hit on a group's [image](Self::image_of).
    pub(crate) fn image_hit(&self, group_spec: &Field) -> Hit {
        let image = group_spec.key("image");
        Field::new(image.name, Some(&self.image_of(group_spec).into())).hit()
    }

    /// Whether nodes find the control plane by gossip, and not by DNS.
    pub(crate) fn uses_gossip(&self) -> bool {
        self.documents.name().trim_end_matches('.').ends_with(".k8s.local")
            && !self.spec("topology.dns.type").equals("None")
    }

    /// Whether the spec names a cloud, and it is not this one.
    pub(crate) fn runs_off(&self, cloud: &str) -> bool {
        self.cloud().is_set() && !self.runs_on(cloud)
    }

    /// Whether pods have only IPv6 addresses.
    pub(crate) fn is_ipv6(&self) -> bool {
        self.spec("nonMasqueradeCIDR").text().contains(':')
    }

    /// Whether add-ons get cloud permissions through their service accounts, and not through the instance.
    pub(crate) fn uses_service_account_roles(&self) -> bool {
        self.spec("iam.useServiceAccountExternalPermissions").is_true()
    }

    /// Each whole InstanceGroup object, with its `metadata`.
    pub(crate) fn groups(&self) -> Vec<Field<'a>> {
        let groups = self.documents.groups.iter().map(|group| {
            let name = group["metadata"]["name"].as_str().unwrap_or_default();
            Field::new(format!("InstanceGroup/{name} "), Some(group))
        });
        groups.collect()
    }

    /// The `spec` of each InstanceGroup.
    pub(crate) fn group_specs(&self) -> Vec<Field<'a>> {
        self.groups().iter().map(|group| group.key("spec")).collect()
    }

    pub(crate) fn group_specs_with_role(&self, role: &str) -> Vec<Field<'a>> {
        self.group_specs().into_iter().filter(|spec| spec.key("role").equals(role)).collect()
    }

    /// The `spec` of each control-plane InstanceGroup.
    pub(crate) fn control_plane_specs(&self) -> Vec<Field<'a>> {
        self.group_specs().into_iter().filter(is_control_plane).collect()
    }

    /// The field at `path` in the Cluster's `spec`, and then in each InstanceGroup's.
    pub(crate) fn in_cluster_and_groups(&self, path: &str) -> Vec<Field<'a>> {
        once(self.spec(path)).chain(self.group_specs().iter().map(|spec| spec.at(path))).collect()
    }

    /// The field at `path` in the Cluster's `masterKubelet` and `kubelet`, and in each group's `kubelet`.
    pub(crate) fn in_kubelet_configs(&self, path: &str) -> Vec<Field<'a>> {
        let configs = once(self.spec("masterKubelet")).chain(self.in_cluster_and_groups("kubelet"));
        configs.map(|config| config.at(path)).collect()
    }

    /// The field at `path` in the Cluster's `kubelet` and `masterKubelet`. kOps validates only these two.
    pub(crate) fn in_cluster_kubelets(&self, path: &str) -> [Field<'a>; 2] {
        ["kubelet", "masterKubelet"].map(|config| self.spec(config).at(path))
    }

    /// The field at `path` in each entry of the Cluster's `etcdClusters`.
    pub(crate) fn in_etcd_clusters(&self, path: &str) -> Vec<Field<'a>> {
        self.spec("etcdClusters").items().iter().map(|etcd| etcd.at(path)).collect()
    }
}

/// Whether an InstanceGroup's `spec` has the control-plane role, under either of its names.
pub(crate) fn is_control_plane(group_spec: &Field) -> bool {
    matches!(group_spec.key("role").text().as_str(), "Master" | "ControlPlane")
}

//! How the rolls of an upgrade select their instances.

use kops_model::{
    Role,
    snapshot::{Group, Instance},
    version::Version,
};

/// One of the two rolls of an upgrade.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The first. It leaves out every group that runs no API server.
    ControlPlane,
    /// The second. It covers every group, since an add-on may have asked for the new control plane to be
    /// replaced too. But it does not force the control plane again.
    Rest,
}

impl Stage {
    /// Whether the first roll covers groups with this role.
    pub fn is_control_plane(role: Role) -> bool {
        matches!(role, Role::ControlPlane | Role::ApiServer)
    }
}

/// A `kops update cluster` that has not run yet. A new kOps or Kubernetes changes every node's configuration.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ForeseenUpdate {
    /// The kOps that will run it, if another one ran the last.
    new_kops: Option<Version>,
    /// The Kubernetes of an instance whose Node does not tell.
    running: Version,
    kubernetes: Version,
}

fn differ(a: &Version, b: &Version) -> bool {
    a.precedes(b) || b.precedes(a)
}

impl ForeseenUpdate {
    /// Each pair is the version before the update and the version after it.
    pub fn new(kops: (&Version, &Version), kubernetes: (&Version, &Version)) -> Self {
        let new_kops = differ(kops.0, kops.1).then(|| kops.1.clone());
        Self { new_kops, running: kubernetes.0.clone(), kubernetes: kubernetes.1.clone() }
    }

    /// Why the update will make `instance` outdated, if the versions show that it will.
    pub(crate) fn reason(&self, group: &Group, instance: &Instance) -> Option<String> {
        if group.role() == Role::Bastion {
            return None;
        }
        let kubelet = instance.node.as_ref().and_then(|node| node.info.kubelet_version.parse().ok());
        let running = kubelet.unwrap_or_else(|| self.running.clone());
        if differ(&running, &self.kubernetes) {
            return Some(format!("Kubernetes {running} -> {}", self.kubernetes));
        }
        self.new_kops.as_ref().map(|kops| format!("kOps {kops} changes its configuration"))
    }
}

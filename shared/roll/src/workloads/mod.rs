//! How the cluster's workloads fare during a roll. Each part answers one question:
//!
//! - [`EvictedWorkloads`]: have the pods that we evicted been recreated and scheduled?
//! - [`NewNodes`]: do workloads start on the new nodes, and keep running there?
//! - [`CriticalWorkloads`]: is a cluster-critical workload unhealthy, whatever the cause?
//! - [`UnreadyAllowance`]: which unready pods are not the roll's fault?

mod allowance;
mod critical;
mod evicted;
mod new_hosts;
mod new_nodes;
mod revisions;
mod successors;

use kops_model::pod::{Pod, Workload};

pub(crate) use self::{
    allowance::UnreadyAllowance,
    critical::CriticalWorkloads,
    evicted::{EvictedWorkloads, Placement},
    new_nodes::{NewNodes, Start},
};

/// The workload of a pod that is meant to keep running. A Job's pods are not.
pub(crate) fn long_running_owner(pod: &Pod) -> Option<&Workload> {
    pod.traits.owner.as_ref().filter(|owner| owner.kind != "Job")
}

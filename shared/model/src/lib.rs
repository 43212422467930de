//! The cluster model: specs, groups, instances, Nodes and the [`snapshot`] that joins them. No I/O.

pub mod budget;
pub mod cloud;
mod compat;
mod contact;
pub mod duration;
mod fault;
pub mod fixture;
mod kube_view;
pub mod lease;
pub mod marks;
mod names;
pub mod node;
pub mod pod;
pub mod scheduling;
pub mod shell;
pub mod size;
mod skipped;
pub mod snapshot;
pub mod spec;
pub mod taints;
pub mod url;
pub mod variable;
pub mod version;
pub mod yaml;

pub use cloud::Standing;
#[allow(deprecated, reason = "their released paths")]
pub use compat::{Group, Instance, Reason, Snapshot, example, fleet};
pub use contact::Contact;
pub use fault::{Fault, FaultKind};
pub use kube_view::{KubeView, Probe};
pub use names::{GroupName, InstanceId, NodeName, closest};
pub use skipped::{Skipped, Unseen};
pub use spec::Role;

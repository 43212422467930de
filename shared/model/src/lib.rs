//! The cluster model: specs, groups, instances, nodes and the [`Snapshot`] that joins them. No I/O.

pub mod budget;
pub mod duration;
pub mod example;
mod fault;
pub mod fleet;
mod join;
pub mod lease;
pub mod marks;
mod names;
pub mod node;
pub mod pod;
mod snapshot;
pub mod spec;
pub mod taints;
pub mod url;
pub mod variable;
pub mod version;
pub mod yaml;

pub use fault::{Fault, FaultKind};
pub use names::{GroupName, InstanceId, NodeName, closest};
pub use snapshot::{Group, Instance, KubeView, Probe, Reason, Skipped, Snapshot, Standing, Unseen};
pub use spec::Role;

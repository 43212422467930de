//! The few fields that we read of each Kubernetes object, and how they become the model's types.
//!
//! These stand in for the types of `k8s-openapi`, which would hold every field of every pod.

mod budget;
mod common;
mod interner;
mod needs;
mod node;
mod pod;
mod pod_protobuf;
mod volume;
mod workload;

pub use budget::WireBudget;
pub use common::Resource;
pub use interner::Interner;
pub use node::WireNode;
pub use pod::WirePod;
pub use pod_protobuf::PodListReader;
pub use volume::WireVolume;
pub use workload::WireWorkload;

//! Nodes as the API sends them.

use std::{net::IpAddr, sync::Arc};

use kops_model::{
    node::{Condition, Node, Taint},
    scheduling::Resources,
};
use serde::Deserialize;

use super::{
    common::{Meta, Resource},
    interner::Interner,
    needs::Quantities,
};

/// Annotations of other tools can hold whole manifests, so a value longer than this is dropped.
const MAX_ANNOTATION_BYTES: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireNode {
    metadata: Meta,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
    taints: Vec<Taint>,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    #[serde(deserialize_with = "kops_model::yaml::or_default")]
    addresses: Vec<Address>,
    allocatable: Quantities,
    conditions: Vec<Condition>,
    volumes_attached: Vec<AttachedVolume>,
    node_info: kops_model::node::NodeInfo,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Deserialize)]
struct AttachedVolume {
    name: String,
}

impl WireNode {
    /// The first valid IP address of this type, such as `InternalIP`.
    pub fn ip(&self, kind: &str) -> Option<IpAddr> {
        let mut of_kind = self.status.addresses.iter().filter(|address| address.kind == kind);
        of_kind.find_map(|address| address.address.parse().ok())
    }
}

impl Resource for WireNode {
    type Model = Node;
    type Extra = Resources;
    const PLURAL: &str = "Nodes";
    const PATH: &str = "/api/v1/nodes";

    fn key(&self) -> String {
        self.metadata.name.clone()
    }

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn take_extra(&mut self, _: &Interner) -> Resources {
        Resources::parse(&self.status.allocatable)
    }

    fn into_model(self, _: &Interner) -> Arc<Node> {
        let Self { mut metadata, spec, status } = self;
        for (key, value) in &mut metadata.annotations {
            if value.len() > MAX_ANNOTATION_BYTES && !key.starts_with("kops") {
                *value = String::new();
            }
        }
        Arc::new(Node {
            name: metadata.name.into(),
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            provider_id: spec.provider_id,
            labels: metadata.labels,
            annotations: metadata.annotations,
            taints: spec.taints,
            unschedulable: spec.unschedulable,
            conditions: status.conditions,
            info: status.node_info,
            volumes: status.volumes_attached.into_iter().map(|volume| volume.name).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::wire::common::model_from_json;

    #[test]
    fn a_node_loses_only_long_values_that_are_not_ours() {
        let long = "x".repeat(1000);
        let node = model_from_json::<WireNode>(json!({
            "metadata": {"name": "n", "annotations": {"theirs": long, kops_model::marks::RECORD: long}},
            "spec": {"providerID": "aws:///a/i-1"},
            "status": {"conditions": [{"type": "Ready", "status": "True"}], "volumesAttached": [{"name": "v"}]},
        }));
        assert_eq!((&*node.annotations["theirs"], &node.annotations[kops_model::marks::RECORD]), ("", &long));
        assert!(node.is_ready() && node.instance() == Some("i-1".into()) && node.volumes == ["v"]);
    }
}

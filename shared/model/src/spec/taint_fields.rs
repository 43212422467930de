//! Reads the taints that a Cluster or an InstanceGroup asks for.

use serde::Deserialize;

use crate::yaml::or_default;

/// The entry of a parsed spec's `labels` that lists the keys of its taints. The spec types are released
/// and cannot gain a field. No real label has this name, since a label's name cannot hold a space.
pub const SPEC_TAINTS: &str = "taints of the spec";

/// The fields in which a Cluster or an InstanceGroup asks for taints, each as `key=value:effect`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct TaintFields {
    #[serde(deserialize_with = "or_default")]
    taints: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    kubelet: KubeletTaints,
    #[serde(deserialize_with = "or_default")]
    master_kubelet: KubeletTaints,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KubeletTaints {
    #[serde(deserialize_with = "or_default")]
    taints: Vec<String>,
}

impl TaintFields {
    /// The entry for [`SPEC_TAINTS`], if the spec asks for any taint.
    pub(super) fn label(&self) -> Option<(String, String)> {
        let all = self.taints.iter().chain(&self.kubelet.taints).chain(&self.master_kubelet.taints);
        let keys: Vec<_> = all.filter_map(|taint| taint.split(['=', ':']).next()).collect();
        (!keys.is_empty()).then(|| (SPEC_TAINTS.to_owned(), keys.join(" ")))
    }
}

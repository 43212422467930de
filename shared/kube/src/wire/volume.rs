//! PersistentVolumes as the API sends them.

use kops_model::scheduling::BoundVolume;
use serde::{Deserialize, de::IgnoredAny};

use super::{common::Meta, needs::NodeAffinity};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireVolume {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    access_modes: Vec<String>,
    claim_ref: Meta,
    host_path: Option<IgnoredAny>,
    local: Option<IgnoredAny>,
    node_affinity: NodeAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
}

impl WireVolume {
    /// `None` unless it is bound. A released volume still names its claim, though that is gone.
    pub fn into_bound(self) -> Option<BoundVolume> {
        let Self { metadata, spec, status } = self;
        let mut volume = BoundVolume::default();
        volume.name = metadata.name;
        volume.claim = format!("{}/{}", spec.claim_ref.namespace, spec.claim_ref.name);
        volume.is_node_path = spec.local.is_some() || spec.host_path.is_some();
        volume.is_for_many_nodes = spec.access_modes.iter().any(|mode| mode.ends_with("Many"));
        volume.nodes = spec.node_affinity.required;
        (status.phase == "Bound").then_some(volume)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_released_volume_is_nobodys() {
        let read = |phase: &str| {
            let spec = json!({"hostPath": {"path": "/data"}, "claimRef": {"namespace": "a", "name": "b"}});
            let volume = json!({"spec": spec, "status": {"phase": phase}});
            serde_json::from_value::<WireVolume>(volume).unwrap().into_bound()
        };
        assert!(read("Bound").is_some_and(|volume| volume.is_node_path && volume.claim == "a/b"));
        assert_eq!(read("Released"), None);
    }
}

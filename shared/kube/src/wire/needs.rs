//! The parts of a pod's spec that say what it needs of a Node.

use std::collections::BTreeMap;

use kops_model::scheduling::{NodeRequirement, Resources};
use serde::Deserialize;

/// A `ResourceList`, such as a container's requests.
pub type Quantities = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodContainer {
    pub image: String,
    resources: Requirements,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Requirements {
    requests: Quantities,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    pub node_affinity: NodeAffinity,
}

/// The node affinity of a pod or of a PersistentVolume.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeAffinity {
    #[serde(alias = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: NodeRequirement,
}

/// What the scheduler reserves for a pod, by the rule of Kubernetes' `PodRequests`.
pub fn pod_requests(
    containers: &[PodContainer],
    init_containers: &[PodContainer],
    pod_level: &Requirements,
    overhead: &Quantities,
) -> Resources {
    // Init containers run one after another, each beside the sidecars that were started before it.
    let (mut total, mut while_starting) = (Resources::default(), Resources::default());
    for container in init_containers {
        let mut requests = Resources::parse(&container.resources.requests);
        requests.add(&total);
        while_starting.raise_to(&requests);
        if container.restart_policy == "Always" {
            total = requests;
        }
    }
    for container in containers {
        total.add(&Resources::parse(&container.resources.requests));
    }
    total.raise_to(&while_starting);
    for (name, amount) in Resources::parse(&pod_level.requests).iter() {
        if matches!(name, "cpu" | "memory") || name.starts_with("hugepages-") {
            total.set(name, amount);
        }
    }
    total.add(&Resources::parse(overhead));
    total.set("pods", 1000);
    total
}

//! Pods and workloads, reduced to the fields that the plugins read. A large cluster has tens of thousands of
//! pods, so what replicas have in common is shared between them.

use std::{collections::BTreeMap, fmt, sync::Arc};

use jiff::Timestamp;

use crate::NodeName;

/// A Kubernetes pod.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    /// `metadata.name`. A StatefulSet reuses it.
    pub name: String,
    /// `metadata.uid`, which tells apart two pods that had one name.
    pub uid: String,
    /// `metadata.creationTimestamp`.
    pub created: Timestamp,
    /// The Node it is bound to.
    pub node: Option<NodeName>,
    /// The pod's template. All replicas of a workload point to one copy.
    pub traits: Arc<PodTemplate>,
    /// `status.phase`.
    pub phase: Phase,
    /// Whether its `Ready` condition is true.
    pub ready: bool,
    /// Whether its deletion has begun.
    pub terminating: bool,
    /// Whether the scheduler has found no Node for it.
    pub unschedulable: bool,
    /// Its regular containers that are not ready.
    pub unready_containers: Vec<String>,
    /// Why it does not run or is not ready, in Kubernetes' words.
    pub trouble: Option<String>,
}

/// The former name of [`PodTemplate`].
#[deprecated(note = "use `PodTemplate`")]
pub type Traits = PodTemplate;

/// The fields that are the same in all replicas of a workload.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct PodTemplate {
    /// `metadata.namespace`.
    pub namespace: String,
    /// `metadata.labels`, which budgets select by.
    pub labels: BTreeMap<String, String>,
    /// The controlling workload. For a Deployment's pod that is the Deployment, not the ReplicaSet.
    pub owner: Option<Workload>,
    /// The priority class, if it is one of the two critical ones.
    pub critical: Option<Critical>,
    /// Whether it is the mirror pod of a static pod.
    pub mirror: bool,
    /// The image of its first container, if it is a mirror pod.
    pub static_image: Option<String>,
    /// Whether it keeps data in an `emptyDir` on disk.
    pub local_data: bool,
    /// Whether it mounts a persistent volume claim.
    pub claims: bool,
    /// Whether the scheduler may put it on a cordoned Node.
    pub tolerates_cordon: bool,
    /// The annotation by which it asks autoscalers not to move it.
    pub do_not_disrupt: Option<&'static str>,
}

/// A controller of pods.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Workload {
    /// Its kind, such as `Deployment`.
    pub kind: String,
    /// The namespace of the controller and its pods.
    pub namespace: String,
    /// The controller's `metadata.name`.
    pub name: String,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// A critical priority class.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Critical {
    /// `system-cluster-critical`.
    Cluster,
    /// `system-node-critical`.
    Node,
}

impl Critical {
    /// The class with this name, if it is critical.
    pub fn from_class(name: &str) -> Option<Self> {
        [Self::Cluster, Self::Node].into_iter().find(|critical| critical.class() == name)
    }

    /// The name of the class.
    pub fn class(self) -> &'static str {
        match self {
            Self::Cluster => "system-cluster-critical",
            Self::Node => "system-node-critical",
        }
    }
}

/// A pod's phase.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[allow(missing_docs, reason = "the phases are Kubernetes' own")]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

impl Pod {
    /// Whether its containers have ended for good.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether it is neither finished nor being deleted.
    pub fn is_active(&self) -> bool {
        !self.is_finished() && !self.terminating
    }

    /// Whether its kubelet cannot run it: a container has crashed, or cannot be pulled or created.
    /// A pod that is only slow to start is not failing.
    pub fn is_failing(&self) -> bool {
        let reason = self.trouble.as_deref().and_then(|trouble| trouble.split(':').next());
        let starting = matches!(reason, None | Some("ContainerCreating" | "PodInitializing"));
        self.node.is_some() && self.is_active() && !self.ready && !starting
    }

    /// Its name and, if it is in trouble, the reason: `pod web-1: CrashLoopBackOff`.
    pub fn describe(&self) -> String {
        match &self.trouble {
            Some(trouble) => format!("pod {}: {trouble}", self.name),
            None => format!("pod {}", self.name),
        }
    }

    /// Whether it is a mirror pod or a DaemonSet's, which a drain leaves on the Node.
    pub fn stays_with_node(&self) -> bool {
        self.traits.mirror || self.traits.owner.as_ref().is_some_and(|owner| owner.kind == "DaemonSet")
    }

    /// Whether its controller is a custom resource, and not one of Kubernetes' built-in kinds.
    pub fn has_custom_controller(&self) -> bool {
        const BUILT_IN: [&str; 6] =
            ["DaemonSet", "Deployment", "Job", "ReplicaSet", "ReplicationController", "StatefulSet"];
        self.traits.owner.as_ref().is_some_and(|owner| !BUILT_IN.contains(&owner.kind.as_str()))
    }

    /// Its `k8s-app` label if it is in `kube-system`, which is how kOps marks its components.
    pub fn system_app(&self) -> Option<&str> {
        if self.traits.namespace != "kube-system" {
            return None;
        }
        self.traits.labels.get("k8s-app").map(String::as_str)
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.traits.namespace, self.name)
    }
}

/// A critical workload that should have pods and has none.
#[derive(Debug, Clone, PartialEq)]
pub struct EmptyWorkload {
    /// The controller that has no pods.
    pub workload: Workload,
    /// The priority class in its pod template.
    pub critical: Critical,
    /// How many pods it should have.
    pub wanted: u32,
    /// Why its controller cannot create them, if it says.
    pub trouble: Option<String>,
}

/// An image that a workload in `kube-system` runs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SystemImage {
    /// The controller whose pod template names the image.
    pub workload: Workload,
    /// The image reference, with its tag or digest.
    pub image: String,
    /// Whether the workload is one of kOps' add-ons, which the next update replaces.
    pub from_kops: bool,
}

/// Whether an object with the labels that `label` looks up belongs to one of kOps' add-ons.
pub fn is_from_kops<'a>(label: impl Fn(&str) -> Option<&'a str>) -> bool {
    label("app.kubernetes.io/managed-by") == Some("kops")
        || label("addon.kops.k8s.io/name").is_some()
        || label("k8s-addon").is_some()
}

/// The answer to an eviction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Eviction {
    /// The pod is being deleted.
    Accepted,
    /// That pod no longer exists.
    Gone,
    /// A disruption budget does not allow it now. The text is the API server's message.
    Refused(String),
}

//! Which taints keep pods off a Node although nobody asked for them.

use std::fmt;

pub use crate::spec::taint_fields::SPEC_TAINTS;
use crate::{
    node::{Node, Taint},
    snapshot::{Group, Snapshot},
};

impl Taint {
    /// Whether it keeps away the pods that do not tolerate it. The cordon's own taint is left out, since
    /// it follows `spec.unschedulable` a moment later.
    fn repels_pods(&self) -> bool {
        self.effect != "PreferNoSchedule" && self.key != "node.kubernetes.io/unschedulable"
    }

    /// Whether its name says that the Node is broken or still starting.
    pub fn marks_a_fault(&self) -> bool {
        self.must_clear() || self.key.ends_with("not-ready")
    }

    /// Whether it is one that Kubernetes or a well-known agent removes once the Node works. Specs set some
    /// of these, so that no pod starts too early, and they count against the Node all the same.
    fn must_clear(&self) -> bool {
        const PREFIXES: [&str; 10] = [
            "node.kubernetes.io/",
            "node.cloudprovider.kubernetes.io/",
            "readiness.k8s.io/",
            "startup-taint.cluster-autoscaler.kubernetes.io/",
            "ignore-taint.cluster-autoscaler.kubernetes.io/",
            "karpenter.sh/unregistered",
            "node.cilium.io/agent-not-ready",
            "ebs.csi.aws.com/agent-not-ready",
            "efs.csi.aws.com/agent-not-ready",
            "cni.istio.io/not-ready",
        ];
        PREFIXES.iter().any(|prefix| self.key.starts_with(prefix))
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value.as_deref() {
            None | Some("") => write!(f, "{}:{}", self.key, self.effect),
            Some(value) => write!(f, "{}={value}:{}", self.key, self.effect),
        }
    }
}

impl Snapshot {
    /// The taints that keep pods off `node`, other than those that `group` should have. Without a
    /// state store, only the taints that kOps itself adds are known to be intended.
    pub fn unexpected_taints<'a>(
        &'a self,
        group: &'a Group,
        node: &'a Node,
    ) -> impl Iterator<Item = &'a Taint> {
        let is_intended = move |taint: &Taint| {
            let lists = [&group.spec.labels, &self.specs.cluster.labels];
            let mut in_spec = lists.iter().filter_map(|labels| labels.get(SPEC_TAINTS));
            in_spec.any(|keys| keys.split(' ').any(|key| key == taint.key))
                || taint.key.starts_with("node-role.kubernetes.io/")
                || (taint.key == "nvidia.com/gpu" && node.labels.contains_key("kops.k8s.io/gpu"))
        };
        node.taints
            .iter()
            .filter(move |taint| taint.repels_pods() && (taint.must_clear() || !is_intended(taint)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Role, fixture::Example, spec::InstanceGroup};

    fn is_unexpected(spec: &str, taint: &str) -> bool {
        let text =
            format!("apiVersion: kops.k8s.io/v1alpha2\nkind: InstanceGroup\nspec: {{role: Node, {spec}}}");
        let mut cluster = Example::default().group("nodes", Role::Node, 1);
        cluster.specs.groups[0] = InstanceGroup::parse(text.as_bytes(), "nodes").unwrap();
        let (key, effect) = taint.split_once(':').unwrap();
        cluster.node("nodes-0").taints.push(Taint {
            key: key.into(),
            effect: effect.into(),
            ..Taint::default()
        });
        let snapshot = cluster.snapshot();
        snapshot.unexpected_taints(&snapshot.groups[0], &cluster.kube.nodes[0]).count() > 0
    }

    #[test]
    fn a_taint_is_expected_if_the_spec_asks_for_it() {
        assert!(is_unexpected("", "team:NoSchedule"));
        assert!(is_unexpected("taints: ['other=a:NoSchedule']", "team:NoExecute"));
        assert!(!is_unexpected("taints: ['team=a:NoSchedule']", "team:NoSchedule"));
        assert!(!is_unexpected("kubelet: {taints: ['team:NoSchedule']}", "team:NoSchedule"));
        assert!(!is_unexpected("", "team:PreferNoSchedule"));
        assert!(!is_unexpected("", "node-role.kubernetes.io/control-plane:NoSchedule"));
    }

    #[test]
    fn only_a_well_known_start_up_taint_must_clear_even_if_the_spec_sets_it() {
        let taint = "storage.example.com/agent-not-ready:NoExecute";
        assert!(is_unexpected("", taint) && !is_unexpected(&format!("taints: ['{taint}']"), taint));
        let taint = "node.cilium.io/agent-not-ready:NoExecute";
        assert!(is_unexpected(&format!("taints: ['{taint}']"), taint));
    }
}

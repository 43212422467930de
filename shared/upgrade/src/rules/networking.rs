//! Network plugins that kOps drops or changes.

use crate::{
    hit::hits,
    rule::{Rule, When},
};

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::Crossing,
        message: "Calico moves its data from etcd to the Kubernetes API, which disrupts the pod network",
        remedy: "Back up etcd, plan for downtime and follow https://kops.sigs.k8s.io/etcd3-migration/",
        only_if: |upgrade| !upgrade.spec("networking.calico.majorVersion").equals("v3"),
        check: |upgrade| hits(upgrade.spec("networking.calico").hit_if_set()),
        ..Rule::error("calico-on-etcd", 12)
    },
    Rule {
        message: "Romana is no longer supported",
        remedy: "Move to another CNI, such as Cilium or Calico",
        check: |upgrade| hits(upgrade.spec("networking.romana").hit_if_set()),
        ..Rule::error("romana", 19)
    },
    Rule {
        message: "The Lyft VPC plugin is no longer supported",
        remedy: "Move to another CNI, such as Cilium or Calico",
        check: |upgrade| hits(upgrade.spec("networking.lyftvpc").hit_if_set()),
        ..Rule::error("lyft-vpc", 23)
    },
    Rule {
        message: "Weave is not supported from Kubernetes 1.23",
        remedy: "Move to another CNI, such as Cilium or Calico, while on Kubernetes 1.22",
        only_if: |upgrade| upgrade.target_kubernetes() >= 23,
        check: |upgrade| hits(upgrade.spec("networking.weave").hit_if_set()),
        ..Rule::error("weave", 23)
    },
    Rule {
        message: "Cilium stops writing each node's status into its network policies",
        remedy: "To keep that, set spec.networking.cilium.disableCNPStatusUpdates: false",
        only_if: |upgrade| upgrade.spec("networking.cilium").is_set(),
        check: |upgrade| hits(upgrade.spec("networking.cilium.disableCNPStatusUpdates").hit_if_unset()),
        ..Rule::info("cilium-policy-status", 23)
    },
    Rule {
        message: "External networking is not supported from Kubernetes 1.26",
        remedy: "Replace spec.networking.external with spec.networking.cni: {}",
        only_if: |upgrade| upgrade.target_kubernetes() >= 26,
        check: |upgrade| hits(upgrade.spec("networking.external").hit_if_set()),
        ..Rule::error("external-networking", 26)
    },
    Rule {
        message: "Canal is not supported from Kubernetes 1.28, and not at all from kOps 1.34",
        remedy: "Move to Calico while on Kubernetes 1.27",
        only_if: |upgrade| upgrade.target_kubernetes() >= 28 || upgrade.target_kops() >= 34,
        check: |upgrade| hits(upgrade.spec("networking.canal").hit_if_set()),
        ..Rule::error("canal", 28)
    },
    Rule {
        when: When::Through(31),
        message: "This kOps refuses Flannel from Kubernetes 1.28",
        remedy: "Stay on Kubernetes 1.27 until you use kOps 1.32, which accepts Flannel again, or move to another CNI",
        only_if: |upgrade| upgrade.target_kubernetes() >= 28,
        check: |upgrade| hits(upgrade.spec("networking.flannel").hit_if_set()),
        ..Rule::error("flannel", 28)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let cni = |name: &str| case(&format!("networking: {{{name}: {{}}}}"));
        let calico = || cni("calico");
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("calico-on-etcd", calico(), case("networking: {calico: {majorVersion: v3}}")),
                ("romana", cni("romana"), cni("romana").kops(17, 18)),
                ("lyft-vpc", cni("lyftvpc"), cni("amazonvpc")),
                ("weave", cni("weave"), cni("weave").kubernetes(22, 22)),
                (
                    "cilium-policy-status",
                    cni("cilium"),
                    case("networking: {cilium: {disableCNPStatusUpdates: false}}"),
                ),
                ("external-networking", cni("external"), cni("external").kubernetes(25, 25)),
                ("canal", cni("canal"), cni("canal").kubernetes(27, 27)),
                ("canal", cni("canal").kops(33, 34).kubernetes(27, 27), cni("calico")),
                ("flannel", cni("flannel"), cni("flannel").kops(31, 32)),
            ],
        );
    }
}

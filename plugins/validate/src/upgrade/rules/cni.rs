//! Settings of Calico and Cilium that kOps refuses.

use crate::upgrade::{
    context::Upgrade,
    hit::hits,
    rule::{Rule, When},
};

fn is_ipv6_only(upgrade: &Upgrade) -> bool {
    upgrade.spec("nonMasqueradeCIDR").text().contains(':')
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps refuses Cilium's encryption type unless encryption is on",
        remedy: "Remove the field, or set spec.networking.cilium.enableEncryption: true",
        only_if: |upgrade| !upgrade.spec("networking.cilium.enableEncryption").is_true(),
        check: |upgrade| hits(upgrade.spec("networking.cilium.encryptionType").hit_if_set()),
        ..Rule::error("cilium-encryption-type", 26)
    },
    Rule {
        when: When::Through(35),
        message: "With ENI addresses, this kOps refuses Cilium without masquerading",
        remedy: "Remove the field. Pods then reach addresses outside the VPC from their node's address",
        only_if: |upgrade| upgrade.spec("networking.cilium.ipam").equals("eni"),
        check: |upgrade| hits(upgrade.spec("networking.cilium.disableMasquerade").hit_if_true()),
        ..Rule::error("cilium-eni-masquerade", 26)
    },
    Rule {
        message: "kOps refuses the CNI's encryption on an IPv6 cluster",
        remedy: "Remove the field",
        only_if: is_ipv6_only,
        check: |upgrade| {
            let switches = ["networking.cilium.enableEncryption", "networking.calico.wireguardEnabled"];
            hits(switches.iter().filter_map(|path| upgrade.spec(path).hit_if_true()))
        },
        ..Rule::error("ipv6-encryption", 26)
    },
    Rule {
        message: "On Azure, kOps refuses Calico with any encapsulation but VXLAN",
        remedy: "Set spec.networking.calico.encapsulationMode: vxlan",
        only_if: |upgrade| upgrade.runs_on("azure"),
        check: |upgrade| {
            let mode = upgrade.spec("networking.calico.encapsulationMode");
            hits(mode.hit_if(mode.is_set() && !mode.equals("vxlan")))
        },
        ..Rule::error("calico-azure-encapsulation", 35)
    },
    Rule {
        message: "kOps refuses Calico's eBPF mode together with kube-proxy, which is on by default",
        remedy: "Set spec.kubeProxy.enabled: false",
        only_if: |upgrade| upgrade.spec("networking.calico.bpfEnabled").is_true(),
        // kOps adds an empty kubeProxy block and validates again, so a spec without one is refused too.
        check: |upgrade| {
            let enabled = upgrade.spec("kubeProxy.enabled");
            hits(enabled.hit_if(!enabled.is_false()))
        },
        ..Rule::error("calico-bpf-kube-proxy", 36)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let cilium = |fields: &str| case(&format!("networking: {{cilium: {{{fields}}}}}"));
        let calico =
            |fields: &str, more: &str| case(&format!("{{networking: {{calico: {{{fields}}}}}, {more}}}"));
        let bpf = |more| calico("bpfEnabled: true", more);
        let eni = || cilium("ipam: eni, disableMasquerade: true");
        let wireguard = |more| calico("wireguardEnabled: true", more);
        let on_azure = |fields| calico(fields, "cloudProvider: azure");
        assert_rules_fire_and_miss(
            super::RULES,
            [
                (
                    "cilium-encryption-type",
                    cilium("encryptionType: ipsec"),
                    cilium("encryptionType: ipsec, enableEncryption: true"),
                ),
                ("cilium-eni-masquerade", eni(), cilium("disableMasquerade: true")),
                ("cilium-eni-masquerade", eni().kops(34, 35), eni().kops(35, 36)),
                (
                    "ipv6-encryption",
                    wireguard("nonMasqueradeCIDR: '::/0'"),
                    wireguard("nonMasqueradeCIDR: 100.64.0.0/10"),
                ),
                ("calico-azure-encapsulation", on_azure("encapsulationMode: ipip"), on_azure("")),
                (
                    "calico-bpf-kube-proxy",
                    bpf("kubeProxy: {logLevel: 2}"),
                    bpf("kubeProxy: {enabled: false}"),
                ),
                ("calico-bpf-kube-proxy", bpf(""), calico("", "")),
            ],
        );
    }
}

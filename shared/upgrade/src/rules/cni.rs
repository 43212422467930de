//! Settings of Calico and Cilium that kOps refuses.

use crate::{
    hit::hits,
    rule::{Rule, When},
};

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
        message: "On Azure, kOps refuses Calico with any encapsulation but VXLAN",
        remedy: "Set spec.networking.calico.encapsulationMode to vxlan, and remove ipipMode",
        only_if: |upgrade| upgrade.runs_on("azure"),
        check: |upgrade| {
            let mode = upgrade.spec("networking.calico.encapsulationMode");
            // kOps sets VXLAN itself, and then refuses IP-in-IP beside it.
            let ipip = upgrade.spec("networking.calico.ipipMode");
            hits(mode.hit_if_other_than("vxlan").into_iter().chain(ipip.hit_if_other_than("Never")))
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
    Rule {
        message: "kOps refuses Cilium without its iptables rules unless the L7 proxy, which is on by default, is off",
        remedy: "Remove the field, or set spec.networking.cilium.enableL7Proxy: false",
        only_if: |upgrade| !upgrade.spec("networking.cilium.enableL7Proxy").is_false(),
        check: |upgrade| hits(upgrade.spec("networking.cilium.IPTablesRulesNoinstall").hit_if_true()),
        ..Rule::error("cilium-l7-iptables", 22)
    },
    Rule {
        message: "kOps refuses spec.networking.cni beside a network plugin that it installs",
        remedy: "Remove spec.networking.cni",
        only_if: |upgrade| {
            let plugins = ["flannel", "calico", "canal", "kuberouter", "amazonvpc", "cilium", "gce"];
            plugins.iter().any(|plugin| upgrade.spec("networking").key(plugin).is_set())
        },
        check: |upgrade| hits(upgrade.spec("networking.cni").hit_if_set()),
        ..Rule::error("cni-and-plugin", 32)
    },
    Rule {
        message: "kOps refuses to limit Cilium's socket load balancing to the host unless that load balancing is on",
        remedy: "Remove the field, or with the new kOps set spec.networking.cilium.bpfLBSock: true",
        only_if: |upgrade| !upgrade.spec("networking.cilium.bpfLBSock").is_true(),
        check: |upgrade| hits(upgrade.spec("networking.cilium.bpfLBSockHostNSOnly").hit_if_true()),
        ..Rule::error("cilium-socket-lb", 34)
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
                ("calico-azure-encapsulation", on_azure("encapsulationMode: ipip"), on_azure("")),
                (
                    "calico-bpf-kube-proxy",
                    bpf("kubeProxy: {logLevel: 2}"),
                    bpf("kubeProxy: {enabled: false}"),
                ),
                ("calico-bpf-kube-proxy", bpf(""), calico("", "")),
                ("calico-azure-encapsulation", on_azure("ipipMode: Always"), on_azure("ipipMode: Never")),
                (
                    "cilium-l7-iptables",
                    cilium("IPTablesRulesNoinstall: true"),
                    cilium("IPTablesRulesNoinstall: true, enableL7Proxy: false"),
                ),
                ("cni-and-plugin", case("networking: {cni: {}, calico: {}}"), case("networking: {cni: {}}")),
                (
                    "cilium-socket-lb",
                    cilium("bpfLBSockHostNSOnly: true"),
                    cilium("bpfLBSockHostNSOnly: true, bpfLBSock: true"),
                ),
            ],
        );
    }
}

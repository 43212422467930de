//! Settings that kOps refuses on an IPv6 cluster.

use crate::{
    hit::hits,
    rule::{Rule, When},
};

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps refuses any IPv6 non-masquerade range but ::/0",
        remedy: "Set spec.nonMasqueradeCIDR to ::/0, in quotes",
        only_if: |upgrade| upgrade.is_ipv6(),
        check: |upgrade| hits(upgrade.spec("nonMasqueradeCIDR").hit_if_other_than("::/0")),
        ..Rule::error("ipv6-non-masquerade", 23)
    },
    Rule {
        when: When::Through(28),
        message: "This kOps refuses an IPv6 cluster whose spec does not ask for the cloud controller manager",
        remedy: "Set spec.cloudControllerManager: {}",
        only_if: |upgrade| upgrade.is_ipv6(),
        check: |upgrade| hits(upgrade.spec("cloudControllerManager").hit_if_unset()),
        ..Rule::error("ipv6-cloud-controller", 23)
    },
    Rule {
        message: "kOps refuses Calico's encapsulation on an IPv6 cluster",
        remedy: "Remove the field",
        only_if: |upgrade| upgrade.is_ipv6(),
        check: |upgrade| hits(upgrade.spec("networking.calico.encapsulationMode").hit_if_other_than("none")),
        ..Rule::error("ipv6-calico-encapsulation", 23)
    },
    Rule {
        message: "kOps refuses the CNI's encryption on an IPv6 cluster",
        remedy: "Remove the field",
        only_if: |upgrade| upgrade.is_ipv6(),
        check: |upgrade| {
            let switches = ["networking.cilium.enableEncryption", "networking.calico.wireguardEnabled"];
            hits(switches.iter().filter_map(|path| upgrade.spec(path).hit_if_true()))
        },
        ..Rule::error("ipv6-encryption", 26)
    },
    Rule {
        message: "kOps refuses to let Calico change the source and destination check on an IPv6 cluster",
        remedy: "Remove the field",
        only_if: |upgrade| upgrade.is_ipv6(),
        check: |upgrade| {
            hits(upgrade.spec("networking.calico.awsSrcDstCheck").hit_if_other_than("DoNothing"))
        },
        ..Rule::error("ipv6-calico-source-check", 26)
    },
    Rule {
        when: When::Through(26),
        message: "This kOps refuses external-dns on an IPv6 cluster",
        remedy: "Use dns-controller, or kOps 1.27",
        only_if: |upgrade| upgrade.is_ipv6(),
        check: |upgrade| hits(upgrade.spec("externalDns.provider").hit_if_equals("external-dns")),
        ..Rule::error("ipv6-external-dns", 26)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let ipv6 = |more: &str| case(&format!("{{nonMasqueradeCIDR: '::/0', {more}}}"));
        let calico = |fields: &str| format!("networking: {{calico: {{{fields}}}}}");
        let dns = || ipv6("externalDns: {provider: external-dns}");
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("ipv6-non-masquerade", case("nonMasqueradeCIDR: 'fd00::/64'"), ipv6("")),
                ("ipv6-cloud-controller", ipv6(""), ipv6("cloudControllerManager: {}")),
                (
                    "ipv6-calico-encapsulation",
                    ipv6(&calico("encapsulationMode: ipip")),
                    ipv6(&calico("encapsulationMode: none")),
                ),
                (
                    "ipv6-encryption",
                    ipv6(&calico("wireguardEnabled: true")),
                    case(&calico("wireguardEnabled: true")),
                ),
                (
                    "ipv6-calico-source-check",
                    ipv6(&calico("awsSrcDstCheck: Disable")),
                    case(&calico("awsSrcDstCheck: Disable")),
                ),
                ("ipv6-external-dns", dns(), dns().kops(26, 27)),
            ],
        );
    }
}

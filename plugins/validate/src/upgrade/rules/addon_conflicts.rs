//! Add-on settings that kOps refuses, mostly because another setting contradicts them.

use crate::upgrade::{
    context::Upgrade,
    hit::{Hit, hits},
    rule::Rule,
};

fn uses_karpenter(upgrade: &Upgrade) -> bool {
    upgrade.spec("karpenter.enabled").is_true()
}

/// Hits on the settings that the node termination handler cannot follow while it reads a queue.
fn refused_in_queue_mode(upgrade: &Upgrade) -> Vec<Hit> {
    let handler = upgrade.spec("nodeTerminationHandler");
    if handler.key("enabled").is_false() || handler.key("enableSQSTerminationDraining").is_false() {
        return Vec::new();
    }
    let drains =
        ["enableSpotInterruptionDraining", "enableScheduledEventDraining"].map(|key| handler.key(key));
    let mut found = hits(drains.iter().filter_map(|drain| drain.hit_if(drain.is_false())));
    if !handler.key("enableRebalanceDraining").is_true() {
        found.extend(handler.key("enableRebalanceMonitoring").hit_if_true());
    }
    found
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps refuses to limit the DNS controller to any namespace but kube-system",
        remedy: "Remove the field, to watch all namespaces",
        check: |upgrade| {
            let namespace = upgrade.spec("externalDns.watchNamespace");
            hits(namespace.hit_if(namespace.is_set() && !namespace.equals("kube-system")))
        },
        ..Rule::error("dns-watch-namespace", 22)
    },
    Rule {
        message: "kOps refuses Karpenter unless service accounts get their own IAM roles",
        remedy: "Set up spec.serviceAccountIssuerDiscovery, and set spec.iam.useServiceAccountExternalPermissions: true",
        only_if: |upgrade| !upgrade.uses_service_account_roles(),
        check: |upgrade| hits(upgrade.spec("karpenter.enabled").hit_if_true()),
        ..Rule::error("karpenter-iam", 26)
    },
    Rule {
        message: "The node termination handler drains on every event in its queue, so kOps refuses a setting that says otherwise",
        remedy: "Remove the field, or set spec.nodeTerminationHandler.enableSQSTerminationDraining: false",
        only_if: |upgrade| upgrade.runs_on("aws"),
        check: refused_in_queue_mode,
        ..Rule::error("termination-handler-drains", 26)
    },
    Rule {
        message: "kOps refuses the node termination handler together with Karpenter",
        remedy: "Remove spec.nodeTerminationHandler",
        only_if: uses_karpenter,
        check: |upgrade| {
            let handler = upgrade.spec("nodeTerminationHandler");
            hits(handler.hit_if(handler.is_set() && !handler.key("enabled").is_false()))
        },
        ..Rule::error("termination-handler-karpenter", 34)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let watch = |namespace: &str| case(&format!("externalDns: {{watchNamespace: {namespace}}}"));
        let karpenter = |more: &str| case(&format!("{{karpenter: {{enabled: true}}, {more}}}"));
        let handler = |fields: &str| case(&format!("nodeTerminationHandler: {{{fields}}}"));
        let no_spot = |more: &str| handler(&format!("enableSpotInterruptionDraining: false, {more}"));
        let monitor =
            |more: &str| handler(&format!("enabled: true, enableRebalanceMonitoring: true, {more}"));
        let (drains, both) = ("termination-handler-drains", "termination-handler-karpenter");
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("dns-watch-namespace", watch("web"), watch("kube-system")),
                (
                    "karpenter-iam",
                    karpenter(""),
                    karpenter("iam: {useServiceAccountExternalPermissions: true}"),
                ),
                (
                    drains,
                    no_spot("enabled: true"),
                    no_spot("enabled: true, enableSQSTerminationDraining: false"),
                ),
                (drains, no_spot(""), no_spot("enabled: false")),
                (drains, monitor(""), monitor("enableRebalanceDraining: true")),
                (
                    both,
                    karpenter("nodeTerminationHandler: {enabled: true}"),
                    karpenter("nodeTerminationHandler: {enabled: false}"),
                ),
                (both, karpenter("nodeTerminationHandler: {}"), karpenter("")),
            ],
        );
    }
}

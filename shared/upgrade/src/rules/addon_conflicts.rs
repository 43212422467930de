//! Add-on settings that kOps refuses, mostly because another setting contradicts them.

use crate::{
    context::Upgrade,
    hit::{Hit, hits},
    rule::{Rule, When},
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
    let mut drains = vec![handler.key("enableSpotInterruptionDraining")];
    if upgrade.target_kops() < 36 {
        drains.push(handler.key("enableScheduledEventDraining"));
    }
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
        check: |upgrade| hits(upgrade.spec("externalDns.watchNamespace").hit_if_other_than("kube-system")),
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
    Rule {
        when: When::Through(22),
        message: "kOps refuses AWS' cloud controller manager and OIDC provider before Kubernetes 1.18",
        remedy: "Upgrade to Kubernetes 1.18 with kOps 1.21 first",
        only_if: |upgrade| upgrade.runs_on("aws") && upgrade.target_kubernetes() < 18,
        check: |upgrade| {
            let provider = upgrade.spec("serviceAccountIssuerDiscovery.enableAWSOIDCProvider").hit_if_true();
            hits(upgrade.spec("cloudControllerManager").hit_if_set().into_iter().chain(provider))
        },
        ..Rule::error("needs-kubernetes-1-18", 22)
    },
    Rule {
        when: When::Through(25),
        message: "kOps refuses Karpenter before Kubernetes 1.21",
        remedy: "Upgrade to Kubernetes 1.21 with kOps 1.24 first",
        only_if: |upgrade| upgrade.target_kubernetes() < 21,
        check: |upgrade| hits(upgrade.spec("karpenter.enabled").hit_if_true()),
        ..Rule::error("karpenter-kubernetes", 25)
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
                (
                    drains,
                    handler("enableScheduledEventDraining: false").kops(34, 35),
                    handler("enableScheduledEventDraining: false").kops(35, 36),
                ),
                (
                    "needs-kubernetes-1-18",
                    case("cloudControllerManager: {}").kubernetes(17, 17),
                    case("cloudControllerManager: {}").kubernetes(17, 18),
                ),
                ("karpenter-kubernetes", karpenter("").kubernetes(20, 20), karpenter("").kubernetes(20, 21)),
            ],
        );
    }
}

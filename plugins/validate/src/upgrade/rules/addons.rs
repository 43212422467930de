//! The add-ons that kOps manages, and those that a spec lists.

use super::{Hit, Rule, Severity, Upgrade, When, hits};
use crate::upgrade::field::Field;

fn manifests<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = Field<'a>> {
    upgrade.spec("addons").items().into_iter().map(|addon| addon.key("manifest"))
}

fn legacy(upgrade: &Upgrade, manifest: &Field) -> Option<Hit> {
    let text = manifest.text();
    let bare = manifest.is_set() && !text.contains('/');
    let in_tree =
        text.split_once("/kubernetes/kops/").map(|(_, rest)| rest).filter(|rest| rest.contains("/addons/"));
    // A URL that names a tag or a commit still resolves.
    let gone = (bare || in_tree.is_some_and(|rest| rest.contains("master/addons/")))
        && (upgrade.target_kubernetes() >= 23 || upgrade.target_kops() >= 33);
    let hit = manifest.hit_if(bare || in_tree.is_some())?;
    Some(if gone { hit.with_severity(Severity::Error) } else { hit })
}

/// A hit if an add-on is enabled and leaves this field to its default.
fn left_unset(addon: &Field, key: &str) -> Vec<Hit> {
    hits(addon.key(key).hit_if_unset().filter(|_| addon.key("enabled").is_true()))
}

fn is_spot(group: &Field) -> bool {
    let policy = group.key("mixedInstancesPolicy");
    let base = policy.key("onDemandBase");
    if policy.is_set() {
        policy.key("onDemandAboveBase").equals("0") && (!base.is_set() || base.equals("0"))
    } else {
        group.key("maxPrice").is_set()
    }
}

fn autoscaler_on_spot(upgrade: &Upgrade) -> Vec<Hit> {
    // Without a role of its own it runs on the control plane, for that role's rights.
    let own_role = upgrade.spec("iam.useServiceAccountExternalPermissions").is_true();
    let hosts = if own_role { upgrade.group_specs_with_role("Node") } else { upgrade.control_plane_specs() };
    let enabled = upgrade.spec("clusterAutoscaler.enabled");
    hits(enabled.hit_if(enabled.is_true() && !hosts.is_empty() && hosts.iter().all(is_spot)))
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::From,
        message: "The add-ons in kOps' repository are unmaintained, and unavailable from Kubernetes 1.23 or kOps 1.33",
        remedy: "Remove the entry, and enable a managed add-on such as spec.metricsServer or spec.clusterAutoscaler",
        check: |upgrade| hits(manifests(upgrade).filter_map(|manifest| legacy(upgrade, &manifest))),
        ..Rule::warning("legacy-addons", 22)
    },
    Rule {
        message: "The node-local DNS cache no longer sends outside names through the cluster's DNS",
        remedy: "To keep that, set spec.kubeDNS.nodeLocalDNS.forwardToKubeDNS: true",
        check: |upgrade| left_unset(&upgrade.spec("kubeDNS.nodeLocalDNS"), "forwardToKubeDNS"),
        ..Rule::warning("node-local-dns-forwarding", 22)
    },
    Rule {
        fix_with_kops: Some(23),
        message: "The snapshot controller's certificate has to be rewritten by kOps 1.23",
        remedy: "Update the cluster with kOps 1.23 before going further",
        check: |upgrade| {
            let enabled = upgrade.spec("snapshotController.enabled");
            hits(enabled.hit_if(enabled.is_true() && upgrade.crosses_kops(23)))
        },
        ..Rule::warning("snapshot-controller", 24)
    },
    Rule {
        message: "cert-manager goes from 1.6 to 1.8, and drops its alpha and beta APIs",
        remedy: "Move your objects to cert-manager.io/v1, and run `cmctl upgrade migrate-api-version`",
        check: |upgrade| {
            let addon = upgrade.spec("certManager");
            hits(
                addon
                    .key("enabled")
                    .hit_if(addon.key("enabled").is_true() && !addon.key("managed").is_false()),
            )
        },
        ..Rule::warning("cert-manager-apis", 24)
    },
    Rule {
        message: "The cluster autoscaler no longer runs on spot instances, and every group that could host it is spot",
        remedy: "Make one of those groups on-demand",
        check: autoscaler_on_spot,
        ..Rule::warning("autoscaler-on-spot", 24)
    },
    Rule {
        message: "The EBS CSI driver has to be 1.3.1 or later",
        remedy: "Remove the pin",
        check: |upgrade| {
            hits(
                upgrade
                    .spec("cloudConfig.awsEBSCSIDriver.version")
                    .hit_if_version(|version| version.numbers() < (1, 3, 1)),
            )
        },
        ..Rule::warning("ebs-csi-version", 24)
    },
    Rule {
        message: "kOps now writes the priority expander's ConfigMap, over yours",
        remedy: "To keep yours, set spec.clusterAutoscaler.createPriorityExpanderConfig: false",
        check: |upgrade| {
            let addon = upgrade.spec("clusterAutoscaler");
            if addon.key("expander").equals("priority") {
                left_unset(&addon, "createPriorityExpanderConfig")
            } else {
                Vec::new()
            }
        },
        ..Rule::warning("autoscaler-priority-config", 26)
    },
    Rule {
        message: "The node termination handler now reads an SQS queue, so kOps needs SQS and EventBridge rights",
        remedy: "Grant them, or set spec.nodeTerminationHandler.enableSQSTerminationDraining: false",
        check: |upgrade| left_unset(&upgrade.spec("nodeTerminationHandler"), "enableSQSTerminationDraining"),
        ..Rule::warning("termination-handler-queue", 26)
    },
    Rule {
        message: "The node termination handler is now installed by default",
        remedy: "To go without, set spec.nodeTerminationHandler.enabled: false",
        check: |upgrade| {
            hits(upgrade.spec("nodeTerminationHandler").hit_if_unset().filter(|_| upgrade.runs_on("aws")))
        },
        ..Rule::info("termination-handler-default", 28)
    },
    Rule {
        message: "The node termination handler starts to post to this webhook (`WEBHOOK_URL`), which is stored in clear",
        remedy: "Check that the URL is current, and that all who can read the spec may know it",
        check: |upgrade| {
            let fields =
                ["webhookURL", "webhookTemplate"].map(|key| upgrade.spec("nodeTerminationHandler").key(key));
            hits(fields.iter().filter(|field| field.is_set()).map(Field::hit_redacted))
        },
        ..Rule::info("termination-handler-webhook", 29)
    },
    Rule {
        message: "kOps refuses to go without the EBS CSI driver",
        remedy: "Remove the field; if you install the driver yourself, set spec.cloudConfig.awsEBSCSIDriver.managed: false",
        check: |upgrade| {
            let enabled = upgrade.spec("cloudConfig.awsEBSCSIDriver.enabled");
            hits(enabled.hit_if(enabled.is_false() && upgrade.runs_on("aws")))
        },
        ..Rule::error("ebs-csi-disabled", 29)
    },
    Rule {
        message: "kOps refuses an add-on at a file:// URL",
        remedy: "Upload the manifest to the state store, and give that URL",
        check: |upgrade| {
            hits(
                manifests(upgrade)
                    .filter_map(|manifest| manifest.hit_if(manifest.text().starts_with("file://"))),
            )
        },
        ..Rule::error("addon-file-url", 36)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    const IN_TREE: &str =
        "https://raw.githubusercontent.com/kubernetes/kops/master/addons/dashboard/addon.yaml";

    fn addon(manifest: &str) -> Case {
        case(&format!("addons: [{{manifest: '{manifest}'}}]"))
    }

    #[test]
    fn each_rule_fires_and_just_misses() {
        let on = |name: &str, more: &str| case(&format!("{name}: {{enabled: true, {more}}}"));
        let cache = |more: &str| case(&format!("kubeDNS: {{nodeLocalDNS: {{enabled: true, {more}}}}}"));
        let ebs = |fields: &str| case(&format!("cloudConfig: {{awsEBSCSIDriver: {{{fields}}}}}"));
        let spot = || on("clusterAutoscaler", "").group("{role: Master, maxPrice: '1'}");
        let mixed = |base: u8| {
            case("{clusterAutoscaler: {enabled: true}, iam: {useServiceAccountExternalPermissions: true}}")
                .group(&format!("mixedInstancesPolicy: {{onDemandAboveBase: 0, onDemandBase: {base}}}"))
        };
        let handler = |more| on("nodeTerminationHandler", more);
        assert_rules_fire_and_miss(
            RULES,
            [
                ("legacy-addons", addon("kubernetes-dashboard"), addon("s3://bucket/addons/addon.yaml")),
                ("legacy-addons", addon(IN_TREE), addon(IN_TREE).kops(20, 21)),
                ("node-local-dns-forwarding", cache(""), cache("forwardToKubeDNS: true")),
                (
                    "snapshot-controller",
                    on("snapshotController", "").kops(22, 24),
                    on("snapshotController", ""),
                ),
                ("cert-manager-apis", on("certManager", ""), on("certManager", "managed: false")),
                ("autoscaler-on-spot", spot(), spot().group("role: Master")),
                ("autoscaler-on-spot", mixed(0), mixed(1)),
                ("ebs-csi-version", ebs("version: v1.3.0"), ebs("version: v1.3.1")),
                (
                    "autoscaler-priority-config",
                    on("clusterAutoscaler", "expander: priority"),
                    on("clusterAutoscaler", "expander: random"),
                ),
                ("termination-handler-queue", handler(""), handler("enableSQSTerminationDraining: false")),
                ("termination-handler-default", case("{}"), handler("")),
                ("termination-handler-webhook", handler("webhookTemplate: a"), handler("")),
                ("ebs-csi-disabled", ebs("enabled: false"), ebs("managed: false")),
                ("addon-file-url", addon("file:///a.yaml"), addon("https://example.com/a.yaml")),
            ],
        );
    }

    #[test]
    fn a_legacy_addon_is_an_error_once_it_cannot_be_fetched() {
        let severity = |case: Case| case.findings("legacy-addons")[0].severity;
        assert_eq!(severity(addon("dashboard")), Severity::Warning);
        assert_eq!(severity(addon("dashboard").kops(28, 29)), Severity::Error);
        assert_eq!(severity(addon(IN_TREE).kops(28, 29)), Severity::Error);
        assert_eq!(severity(addon(&IN_TREE.replace("master", "v1.20.0")).kops(28, 29)), Severity::Warning);
    }

    #[test]
    fn the_webhook_is_a_note_that_does_not_show_its_url() {
        let hooked = case("nodeTerminationHandler: {webhookURL: 'https://example.com/secret'}");
        let finding = hooked.findings("termination-handler-webhook").remove(0);
        assert_eq!((finding.severity, finding.value.as_str()), (Severity::Info, "set"));
    }
}

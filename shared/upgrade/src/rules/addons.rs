//! The add-ons that kOps manages, and those that a spec lists.

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    report::Severity,
    rule::{Rule, When},
};

/// The `manifest` of each entry in `spec.addons`.
fn manifests<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = Field<'a>> {
    upgrade.spec("addons").items().into_iter().map(|addon| addon.key("manifest"))
}

/// A hit if `manifest` names an add-on in kOps' own repository, by a bare name or by URL. It is an error
/// once kOps can no longer fetch the add-on.
fn legacy_addon(upgrade: &Upgrade, manifest: &Field) -> Option<Hit> {
    let text = manifest.text();
    let is_bare_name = manifest.is_set() && !text.contains('/');
    let path_in_repository = text.split_once("/kubernetes/kops/").map_or("", |(_, path)| path);
    let hit = manifest.hit_if(is_bare_name || path_in_repository.contains("/addons/"))?;

    // A URL that names a tag or a commit keeps working after the add-on has left the master branch.
    let follows_master = is_bare_name || path_in_repository.contains("master/addons/");
    let is_removed = upgrade.target_kubernetes() >= 23 || upgrade.target_kops() >= 33;
    Some(if follows_master && is_removed { hit.with_severity(Severity::Error) } else { hit })
}

/// A hit if an add-on is enabled and leaves its field `key` at the default.
fn enabled_with_default(addon: &Field, key: &str) -> Vec<Hit> {
    let field = addon.key(key);
    hits(field.hit_if(addon.key("enabled").is_true() && !field.is_set()))
}

fn has_only_spot_instances(group_spec: &Field) -> bool {
    let policy = group_spec.key("mixedInstancesPolicy");
    let base = policy.key("onDemandBase");
    if policy.is_set() {
        policy.key("onDemandAboveBase").equals("0") && (!base.is_set() || base.equals("0"))
    } else {
        group_spec.key("maxPrice").is_set()
    }
}

/// Whether every group that could run the cluster autoscaler has only spot instances.
fn autoscaler_hosts_are_spot(upgrade: &Upgrade) -> bool {
    // Without an IAM role of its own, the autoscaler runs on the control plane to use that role.
    let hosts = if upgrade.uses_service_account_roles() {
        upgrade.group_specs_with_role("Node")
    } else {
        upgrade.control_plane_specs()
    };
    !hosts.is_empty() && hosts.iter().all(has_only_spot_instances)
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::From,
        message: "The add-ons in kOps' repository are unmaintained, and unavailable from Kubernetes 1.23 or kOps 1.33",
        remedy: "Remove the entry, and enable a managed add-on such as spec.metricsServer or spec.clusterAutoscaler",
        check: |upgrade| hits(manifests(upgrade).filter_map(|manifest| legacy_addon(upgrade, &manifest))),
        ..Rule::warning("legacy-addons", 22)
    },
    Rule {
        message: "The node-local DNS cache no longer sends outside names through the cluster's DNS",
        remedy: "To keep that, set spec.kubeDNS.nodeLocalDNS.forwardToKubeDNS: true",
        check: |upgrade| enabled_with_default(&upgrade.spec("kubeDNS.nodeLocalDNS"), "forwardToKubeDNS"),
        ..Rule::warning("node-local-dns-forwarding", 22)
    },
    Rule {
        fix_with_kops: Some(23),
        message: "The snapshot controller's certificate has to be rewritten by kOps 1.23",
        remedy: "Update the cluster with kOps 1.23 before going further",
        only_if: |upgrade| upgrade.crosses_kops(23),
        check: |upgrade| hits(upgrade.spec("snapshotController.enabled").hit_if_true()),
        ..Rule::warning("snapshot-controller", 24)
    },
    Rule {
        message: "cert-manager goes from 1.6 to 1.8, and drops its alpha and beta APIs",
        remedy: "Move your objects to cert-manager.io/v1, and run `cmctl upgrade migrate-api-version`",
        only_if: |upgrade| !upgrade.spec("certManager.managed").is_false(),
        check: |upgrade| hits(upgrade.spec("certManager.enabled").hit_if_true()),
        ..Rule::warning("cert-manager-apis", 24)
    },
    Rule {
        message: "The cluster autoscaler no longer runs on spot instances, and every group that could host it is spot",
        remedy: "Make one of those groups on-demand",
        only_if: autoscaler_hosts_are_spot,
        check: |upgrade| hits(upgrade.spec("clusterAutoscaler.enabled").hit_if_true()),
        ..Rule::warning("autoscaler-on-spot", 24)
    },
    Rule {
        message: "The EBS CSI driver has to be 1.3.1 or later",
        remedy: "Remove the pin",
        check: |upgrade| {
            let pin = upgrade.spec("cloudConfig.awsEBSCSIDriver.version");
            hits(pin.hit_if_version(|version| version.numbers() < (1, 3, 1)))
        },
        ..Rule::warning("ebs-csi-version", 24)
    },
    Rule {
        message: "kOps now writes the priority expander's ConfigMap, over yours",
        remedy: "To keep yours, set spec.clusterAutoscaler.createPriorityExpanderConfig: false",
        only_if: |upgrade| upgrade.spec("clusterAutoscaler.expander").equals("priority"),
        check: |upgrade| {
            enabled_with_default(&upgrade.spec("clusterAutoscaler"), "createPriorityExpanderConfig")
        },
        ..Rule::warning("autoscaler-priority-config", 26)
    },
    Rule {
        message: "The node termination handler now reads an SQS queue, so kOps needs SQS and EventBridge rights",
        remedy: "Grant them, or set spec.nodeTerminationHandler.enableSQSTerminationDraining: false",
        check: |upgrade| {
            enabled_with_default(&upgrade.spec("nodeTerminationHandler"), "enableSQSTerminationDraining")
        },
        ..Rule::warning("termination-handler-queue", 26)
    },
    Rule {
        message: "The node termination handler is now installed by default",
        remedy: "To go without, set spec.nodeTerminationHandler.enabled: false",
        only_if: |upgrade| upgrade.runs_on("aws"),
        check: |upgrade| hits(upgrade.spec("nodeTerminationHandler").hit_if_unset()),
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
        only_if: |upgrade| upgrade.runs_on("aws"),
        check: |upgrade| {
            let enabled = upgrade.spec("cloudConfig.awsEBSCSIDriver.enabled");
            hits(enabled.hit_if(enabled.is_false()))
        },
        ..Rule::error("ebs-csi-disabled", 29)
    },
    Rule {
        message: "kOps refuses an add-on at a file:// URL",
        remedy: "Upload the manifest to the state store, and give that URL",
        check: |upgrade| {
            hits(manifests(upgrade).filter_map(|manifest| manifest.hit_if_starts_with("file://")))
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
    fn each_rule_fires_and_has_a_near_miss() {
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

//! What is particular to a cloud.

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    report::Severity,
    rule::{Rule, When},
};

/// Hits on the cluster's Spotinst settings, and on the first Spotinst label of each group.
fn spotinst_settings(upgrade: &Upgrade) -> Vec<Hit> {
    let settings = ["spotinstProduct", "spotinstOrientation"].map(|key| upgrade.spec("cloudConfig").key(key));
    let mut found = hits(settings.iter().filter_map(Field::hit_if_set));
    for group in upgrade.groups() {
        let labels = group.at("metadata.labels").entries();
        if let Some((_, label)) = labels.iter().find(|(key, _)| key.starts_with("spotinst.io/")) {
            found.push(label.hit());
        }
    }
    found
}

/// Whether a group's user data sets the `S3_*` variables, which passes the credentials through cloud-init.
fn user_data_has_s3_credentials(upgrade: &Upgrade) -> bool {
    let groups = upgrade.group_specs();
    groups.iter().flat_map(|group| group.key("additionalUserData").strings()).any(|text| text.contains("S3_"))
}

/// The fields that belong to one cloud, with the kOps minor from which they are refused on any other.
const SETTINGS_OF_ONE_CLOUD: [(&str, u64, &[&str]); 4] = [
    ("aws", 26, &["cloudConfig.awsEBSCSIDriver", "awsLoadBalancerController", "podIdentityWebhook"]),
    ("gce", 26, &["cloudConfig.gcpPDCSIDriver", "cloudConfig.gceServiceAccount"]),
    (
        "aws",
        27,
        &[
            "cloudConfig.disableSecurityGroupIngress",
            "cloudConfig.elbSecurityGroup",
            "cloudConfig.nodeIPFamilies",
            "cloudConfig.spotinstOrientation",
            "cloudConfig.spotinstProduct",
        ],
    ),
    ("gce", 27, &["cloudConfig.multizone", "cloudConfig.nodeTags", "cloudConfig.nodeInstancePrefix"]),
];

fn settings_of_other_clouds(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for (cloud, release, paths) in SETTINGS_OF_ONE_CLOUD {
        if upgrade.runs_off(cloud) && upgrade.target_kops() >= release {
            let set = paths.iter().filter_map(|path| upgrade.spec(path).hit_if_set());
            found.extend(set.map(|hit| hit.with_release(release)));
        }
    }
    found
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps refuses legacy IAM permissions, which up to 1.22 a spec with no iam block has too",
        remedy: "Set spec.iam.legacy: false, and grant what workloads still need in spec.additionalPolicies",
        check: |upgrade| {
            let legacy = upgrade.spec("iam.legacy");
            let is_legacy_by_default = upgrade.target_kops() <= 22 && !upgrade.spec("iam").is_set();
            hits(legacy.hit_if(legacy.is_true() || is_legacy_by_default))
        },
        ..Rule::error("legacy-iam", 19)
    },
    Rule {
        message: "Alibaba Cloud is no longer supported",
        remedy: "Stay on kOps 1.23, or move the workloads to another cluster",
        check: |upgrade| hits(upgrade.hit_if_cloud("alicloud")),
        ..Rule::error("alibaba-cloud", 24)
    },
    Rule {
        message: "OpenStack nodes no longer get the S3 credentials that they need to join by gossip",
        remedy: "Set spec.topology.dns.type: None, or pass the credentials through cloud-init",
        only_if: |upgrade| {
            upgrade.runs_on("openstack") && upgrade.uses_gossip() && !user_data_has_s3_credentials(upgrade)
        },
        check: |upgrade| hits(upgrade.spec("configBase").hit_if_starts_with("s3://")),
        ..Rule::error("openstack-gossip-s3", 27)
    },
    Rule {
        when: When::From,
        message: "From Kubernetes 1.27, machines download the ECR credential provider from your file repository",
        remedy: "Mirror it with `kops get assets --copy`",
        only_if: |upgrade| upgrade.runs_on("aws") && upgrade.first_runs_kubernetes(27),
        check: |upgrade| hits(upgrade.spec("assets.fileRepository").hit_if_set()),
        ..Rule::warning("ecr-credential-provider", 27)
    },
    Rule {
        when: When::From,
        message: "From Kubernetes 1.29, machines download auth-provider-gcp to pull from GCR and Artifact Registry",
        remedy: "Check that they can reach it; with a file repository, mirror it with `kops get assets --copy`",
        only_if: |upgrade| upgrade.runs_on("gce") && upgrade.first_runs_kubernetes(29),
        check: |upgrade| match upgrade.spec("assets.fileRepository").hit_if_set() {
            Some(repository) => vec![repository.with_severity(Severity::Warning)],
            None => hits(upgrade.hit_if_cloud("gce")),
        },
        ..Rule::info("gcp-credential-provider", 29)
    },
    Rule {
        message: "The default StorageClass changes from standard-csi to balanced-csi",
        remedy: "Set storageClassName in the claims that need standard-csi",
        check: |upgrade| hits(upgrade.hit_if_cloud("gce")),
        ..Rule::warning("gce-storage-class", 29)
    },
    Rule {
        message: "Traffic inside the cluster moves to a new internal load balancer",
        remedy: "Update, roll, and only then run `kops update cluster --prune --yes`",
        check: |upgrade| hits(upgrade.hit_if_cloud("gce")),
        ..Rule::warning("gce-internal-load-balancer", 29)
    },
    Rule {
        when: When::From,
        message: "From Kubernetes 1.29, the proxy that hides instance metadata from pods is not installed",
        remedy: "If you rely on it, block the metadata server with a network policy",
        only_if: |upgrade| upgrade.first_runs_kubernetes(29),
        check: |upgrade| hits(upgrade.hit_if_cloud("gce")),
        ..Rule::warning("gce-metadata-proxy", 29)
    },
    Rule {
        message: "Version 2 of the Ocean controller replaces the Spotinst controller",
        remedy: "Update whatever refers to the old controller's objects; only its Secret stays",
        check: spotinst_settings,
        ..Rule::info("spotinst-controller", 31)
    },
    Rule {
        message: "Scale set settings get new names, and the default admin user becomes kops",
        remedy: "Update your automation and SSH configuration",
        check: |upgrade| hits(upgrade.hit_if_cloud("azure")),
        ..Rule::info("azure-names", 34)
    },
    Rule {
        message: "The control plane now gets the Contributor role, but keeps its old Owner role",
        remedy: "After the update, remove Owner with `az role assignment delete`",
        check: |upgrade| hits(upgrade.hit_if_cloud("azure")),
        ..Rule::info("azure-owner-role", 36)
    },
    Rule {
        message: "Lowering a group's minSize no longer deletes servers",
        remedy: "Remove servers with `kops delete instance`",
        check: |upgrade| hits(upgrade.hit_if_cloud("hetzner")),
        ..Rule::info("hetzner-min-size", 36)
    },
    Rule {
        message: "With service account roles, the control plane's own role loses Route 53",
        remedy: "Grant it to the workloads that need it, in spec.additionalPolicies or a service account role",
        only_if: |upgrade| upgrade.runs_on("aws"),
        check: |upgrade| hits(upgrade.spec("iam.useServiceAccountExternalPermissions").hit_if_true()),
        ..Rule::warning("control-plane-route53", 37)
    },
    Rule {
        message: "Instance roles lose direct KMS calls and some EC2 rights",
        remedy: "If workloads borrow those, grant them in spec.additionalPolicies",
        check: |upgrade| hits(upgrade.hit_if_cloud("aws")),
        ..Rule::info("instance-role-rights", 37)
    },
    Rule {
        when: When::Through(28),
        message: "This kOps refuses the external cloud controller manager, the default from Kubernetes 1.24, without the EBS CSI driver",
        remedy: "Set spec.cloudConfig.awsEBSCSIDriver.enabled: true",
        only_if: |upgrade| {
            upgrade.runs_on("aws")
                && (upgrade.spec("cloudControllerManager").is_set() || upgrade.target_kubernetes() >= 24)
        },
        check: |upgrade| {
            let driver = upgrade.spec("cloudConfig.awsEBSCSIDriver");
            let is_off_by_default = !driver.is_set() && upgrade.target_kubernetes() < 22;
            hits(driver.key("enabled").hit_if(driver.key("enabled").is_false() || is_off_by_default))
        },
        ..Rule::error("aws-cloud-controller-ebs", 22)
    },
    Rule {
        message: "kOps cannot read a Cluster that has a setting of another cloud, even one that is off",
        remedy: "Remove the field before you change the kOps binary",
        check: settings_of_other_clouds,
        ..Rule::error("other-cloud-settings", 26)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    const MIRROR: &str = "assets: {fileRepository: 'https://example.com'}";

    const NO_EBS: &str = "cloudConfig: {awsEBSCSIDriver: {enabled: false}}";

    fn on(cloud: &str, more: &str) -> Case {
        case(&format!("{{cloudProvider: {cloud}, {more}}}"))
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let openstack = |scheme: &str| {
            on("openstack", &format!("configBase: '{scheme}://b'"))
                .edit(|cluster| cluster["metadata"]["name"] = "a.k8s.local".into())
        };
        let (aws, gce, azure) = (|| on("aws", ""), || on("gce", ""), || on("azure", ""));
        let roles = |value: bool| case(&format!("iam: {{useServiceAccountExternalPermissions: {value}}}"));
        assert_rules_fire_and_miss(
            RULES,
            [
                ("legacy-iam", case("iam: {legacy: true}").kops(30, 31), case("iam: {}")),
                ("legacy-iam", aws().kops(21, 22), aws().kops(22, 23)),
                ("alibaba-cloud", on("alicloud", ""), on("alicloud", "").kops(22, 23)),
                ("openstack-gossip-s3", openstack("s3"), openstack("swift")),
                (
                    "openstack-gossip-s3",
                    openstack("s3").group("{}"),
                    openstack("s3").group("additionalUserData: [{content: S3_REGION=a}]"),
                ),
                ("ecr-credential-provider", on("aws", MIRROR), on("aws", MIRROR).kubernetes(26, 26)),
                ("gcp-credential-provider", gce(), gce().kubernetes(28, 28)),
                ("gce-storage-class", gce(), gce().kops(29, 30)),
                ("gce-internal-load-balancer", gce(), aws()),
                ("gce-metadata-proxy", gce(), gce().kubernetes(28, 28)),
                (
                    "spotinst-controller",
                    case("cloudConfig: {spotinstProduct: Linux/UNIX}"),
                    case("cloudConfig: {}"),
                ),
                ("azure-names", azure(), azure().kops(34, 35)),
                ("azure-owner-role", azure(), aws()),
                ("hetzner-min-size", on("hetzner", ""), aws()),
                ("control-plane-route53", roles(true), roles(false)),
                ("instance-role-rights", aws(), gce()),
                (
                    "aws-cloud-controller-ebs",
                    on("aws", "cloudControllerManager: {}").kubernetes(21, 21),
                    on("aws", "cloudControllerManager: {}"),
                ),
                ("aws-cloud-controller-ebs", on("aws", NO_EBS).kops(23, 24), on("aws", NO_EBS).kops(22, 23)),
                ("other-cloud-settings", on("gce", NO_EBS), on("aws", NO_EBS)),
                (
                    "other-cloud-settings",
                    on("aws", "cloudConfig: {multizone: false}").kops(26, 27),
                    on("aws", "cloudConfig: {multizone: false}"),
                ),
            ],
        );
    }

    #[test]
    fn the_gcp_credential_provider_is_a_warning_only_with_a_mirror() {
        let severity = |more| on("gce", more).findings("gcp-credential-provider")[0].severity;
        assert_eq!((severity(""), severity(MIRROR)), (Severity::Info, Severity::Warning));
    }
}

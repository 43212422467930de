//! How the API server is reached, and who may use it.

use std::iter::once;

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    report::Severity,
    rule::{Rule, When},
};

/// A hit if the API is behind an AWS Classic load balancer, which is also what an unset class means.
fn classic_load_balancer(upgrade: &Upgrade) -> Option<Hit> {
    if !upgrade.runs_on("aws") {
        return None;
    }
    let balancer = upgrade.spec("api.loadBalancer");
    if balancer.is_set() {
        let class = balancer.key("class");
        return class.hit_if(!class.is_set() || class.equals("Classic"));
    }
    if upgrade.spec("api.dns").is_set() {
        return None;
    }

    // If the spec asks for neither, kOps adds a load balancer when the API is served from a private subnet.
    let private_subnets: Vec<_> = upgrade
        .spec("subnets")
        .items()
        .iter()
        .filter(|subnet| subnet.key("type").equals("Private"))
        .map(|subnet| subnet.key("name").text())
        .collect();
    let mut api_groups = upgrade.group_specs_with_role("APIServer");
    if api_groups.is_empty() {
        api_groups = upgrade.control_plane_specs();
    }
    if api_groups.is_empty() && !private_subnets.is_empty() {
        return Some(balancer.hit().unknown_because("the input has no control-plane group"));
    }
    let is_private = |group: &Field| {
        group.key("subnets").items().iter().any(|name| private_subnets.contains(&name.text()))
    };
    let hit = balancer.hit_if(api_groups.iter().any(is_private))?;
    Some(hit.with_detail("a control plane in a private subnet gets one by default"))
}

/// Raises a deprecation warning to an error if the target is kOps 1.37 or later, which removes the feature.
fn error_from_1_37(upgrade: &Upgrade, hit: Hit) -> Hit {
    if upgrade.target_kops() >= 37 { hit.with_severity(Severity::Error).with_release(37) } else { hit }
}

/// Hits on the Cluster and the InstanceGroups whose `apiVersion` is old.
fn old_api_version(upgrade: &Upgrade, is_old: fn(&str) -> bool) -> Vec<Hit> {
    let versions = once(upgrade.cluster()).chain(upgrade.groups()).map(|object| object.key("apiVersion"));
    hits(versions.filter_map(|version| version.hit_if(is_old(&version.text()))))
}

/// The settings of the API's load balancer that only AWS has.
const AWS_ONLY_SETTINGS: [&str; 8] = [
    "accessLog",
    "additionalSecurityGroups",
    "class",
    "crossZoneLoadBalancing",
    "idleTimeoutSeconds",
    "securityGroupOverride",
    "sslCertificate",
    "sslPolicy",
];

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "The API group of kOps' objects is now kops.k8s.io",
        remedy: "Set apiVersion: kops.k8s.io/v1alpha2",
        check: |upgrade| old_api_version(upgrade, |version| version.starts_with("kops/")),
        ..Rule::warning("api-group-kops", 15)
    },
    Rule {
        message: "kOps no longer reads v1alpha1 objects",
        remedy: "Export them as kops.k8s.io/v1alpha2 with `kops get -o yaml` of kOps 1.17, and apply them with `kops replace -f`",
        check: |upgrade| old_api_version(upgrade, |version| version.ends_with("/v1alpha1")),
        ..Rule::error("api-v1alpha1", 18)
    },
    Rule {
        message: "From Kubernetes 1.19, kOps' credentials do not pass a Classic load balancer that has its own certificate",
        remedy: "Set spec.api.loadBalancer.class: Network",
        only_if: |upgrade| {
            upgrade.target_kubernetes() >= 19 && upgrade.spec("api.loadBalancer.sslCertificate").is_set()
        },
        check: |upgrade| hits(classic_load_balancer(upgrade)),
        ..Rule::error("classic-load-balancer-certificate", 19)
    },
    Rule {
        message: "kOps refuses the node authorizer, whose job kops-controller has taken over",
        remedy: "Remove spec.nodeAuthorization",
        check: |upgrade| hits(upgrade.spec("nodeAuthorization").hit_if_set()),
        ..Rule::error("node-authorization", 20)
    },
    Rule {
        message: "kOps refuses an internal load balancer for the API unless a subnet is Private",
        remedy: "Add a subnet of type Private",
        only_if: |upgrade| {
            !upgrade.spec("subnets").items().iter().any(|subnet| subnet.key("type").equals("Private"))
        },
        check: |upgrade| hits(upgrade.spec("api.loadBalancer.type").hit_if_equals("Internal")),
        ..Rule::error("internal-load-balancer-subnet", 25)
    },
    Rule {
        message: "kOps refuses a discovery store in an S3 bucket that has a dot in its name",
        remedy: "Move to a bucket without dots. That changes the issuer of service account tokens, so plan for their renewal",
        check: |upgrade| {
            let store = upgrade.spec("serviceAccountIssuerDiscovery.discoveryStore");
            let url = store.text();
            let bucket = url.strip_prefix("s3://").and_then(|rest| rest.split('/').next());
            hits(store.hit_if(bucket.is_some_and(|bucket| bucket.contains('.'))))
        },
        ..Rule::error("discovery-bucket-name", 25)
    },
    Rule {
        message: "kOps refuses this load balancer setting on any cloud but AWS",
        remedy: "Remove the field, which has no effect here",
        only_if: |upgrade| upgrade.runs_off("aws"),
        check: |upgrade| {
            let is_accepted_again = |key: &str| key == "idleTimeoutSeconds" && upgrade.target_kops() >= 37;
            let keys = AWS_ONLY_SETTINGS.iter().filter(|key| !is_accepted_again(key));
            hits(keys.filter_map(|key| upgrade.spec("api.loadBalancer").key(key).hit_if_set()))
        },
        ..Rule::error("load-balancer-aws-only", 27)
    },
    Rule {
        when: When::From,
        fix_with_kops: Some(36),
        message: "A Classic load balancer for the API is deprecated, and kOps 1.37 refuses it",
        remedy: "With kOps 1.36 or older, set spec.api.loadBalancer.class: Network and follow https://github.com/kubernetes/kops/blob/master/permalinks/acm_nlb.md",
        check: |upgrade| hits(classic_load_balancer(upgrade).map(|hit| error_from_1_37(upgrade, hit))),
        ..Rule::warning("classic-load-balancer", 26)
    },
    Rule {
        when: When::From,
        fix_with_kops: Some(36),
        message: "Gossip DNS is deprecated, and kOps 1.37 refuses it",
        remedy: "With kOps 1.36, reconcile, set spec.topology.dns.type: None (on AWS this needs a Network load balancer), and reconcile again; see https://kops.sigs.k8s.io/gossip/",
        only_if: |upgrade| upgrade.uses_gossip(),
        check: |upgrade| vec![error_from_1_37(upgrade, upgrade.cluster().at("metadata.name").hit())],
        ..Rule::warning("gossip-dns", 29)
    },
    Rule {
        message: "A spec that is applied without an authorization mode now gets RBAC, not AlwaysAllow",
        remedy: "Set spec.authorization.rbac: {} once your workloads have roles, or spec.authorization.alwaysAllow: {} to stay as you are",
        check: |upgrade| {
            let modes = upgrade.spec("authorization");
            hits(modes.hit_if(modes.entries().is_empty()))
        },
        ..Rule::warning("authorization-default", 36)
    },
    Rule {
        message: "kOps refuses this kind of DNS zone on this cloud",
        remedy: "Set spec.topology.dns.type: None",
        only_if: |upgrade| !upgrade.uses_gossip(),
        check: |upgrade| {
            let zone_type = upgrade.spec("topology.dns.type");
            let has_no_zones = upgrade.runs_on("azure") || upgrade.runs_on("hetzner");
            let has_no_private_zones = upgrade.runs_on("digitalocean") || upgrade.runs_on("scaleway");
            let is_refused = (has_no_zones && !zone_type.equals("None"))
                || (has_no_private_zones && zone_type.equals("Private"));
            hits(zone_type.hit_if(is_refused))
        },
        ..Rule::error("dns-topology", 36)
    },
    Rule {
        message: "kOps refuses gossip settings",
        remedy: "Remove the field",
        check: |upgrade| {
            let fields = [upgrade.spec("gossipConfig"), upgrade.spec("dnsControllerGossipConfig")];
            hits(fields.iter().filter_map(Field::hit_if_set))
        },
        ..Rule::error("gossip-config", 37)
    },
    Rule {
        message: "kOps refuses an AWS OIDC provider without a discovery store",
        remedy: "Set spec.serviceAccountIssuerDiscovery.discoveryStore, or remove the field",
        only_if: |upgrade| {
            ["discoveryStore", "discoveryService"]
                .iter()
                .all(|key| !upgrade.spec("serviceAccountIssuerDiscovery").key(key).is_set())
        },
        check: |upgrade| {
            hits(upgrade.spec("serviceAccountIssuerDiscovery.enableAWSOIDCProvider").hit_if_true())
        },
        ..Rule::error("oidc-provider-store", 22)
    },
    Rule {
        when: When::Through(32),
        message: "This kOps refuses a security group of your own on a Network load balancer",
        remedy: "Remove the field, or use kOps 1.32.1 or later",
        only_if: |upgrade| {
            upgrade.spec("api.loadBalancer.class").equals("Network")
                && (upgrade.target_kops() < 32 || upgrade.to.kops.patch() == Some(0))
        },
        check: |upgrade| hits(upgrade.spec("api.loadBalancer.securityGroupOverride").hit_if_set()),
        ..Rule::error("nlb-security-group-override", 27)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    const OWN_GROUP: &str = "api: {loadBalancer: {class: Network, securityGroupOverride: sg-1}}";
    const CLASSIC: &str = "api: {loadBalancer: {class: Classic}}";
    const UNSET: &str = "api: {loadBalancer: {type: Public}}";

    fn gossip(case: Case) -> Case {
        case.edit(|cluster| cluster["metadata"]["name"] = "a.k8s.local.".into())
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let version =
            |version: &'static str| case("{}").edit(|cluster| cluster["apiVersion"] = version.into());
        let certified = || case("api: {loadBalancer: {sslCertificate: arn}}");
        let dns = |cloud: &str, kind: &str| {
            case(&format!("{{cloudProvider: {cloud}, topology: {{dns: {{type: {kind}}}}}}}"))
        };
        let internal = |subnet: &str| {
            case(&format!("{{api: {{loadBalancer: {{type: Internal}}}}, subnets: [{{type: {subnet}}}]}}"))
        };
        let discovery =
            |url: &str| case(&format!("serviceAccountIssuerDiscovery: {{discoveryStore: '{url}'}}"));
        let private = || {
            case("subnets: [{name: a, type: Private}, {name: b, type: Public}]")
                .group("{role: Master, subnets: [a]}")
        };
        assert_rules_fire_and_miss(
            RULES,
            [
                ("api-group-kops", version("kops/v1alpha2"), case("{}")),
                ("api-v1alpha1", version("kops.k8s.io/v1alpha1"), version("kops/v1alpha2")),
                ("classic-load-balancer-certificate", certified(), certified().kubernetes(18, 18)),
                ("node-authorization", case("nodeAuthorization: {}"), case("nodeAuthorization: null")),
                ("internal-load-balancer-subnet", internal("Public"), internal("Private")),
                ("discovery-bucket-name", discovery("s3://a.b/c"), discovery("s3://a/b.c")),
                (
                    "load-balancer-aws-only",
                    case(&format!("{{cloudProvider: gce, {CLASSIC}}}")),
                    case(CLASSIC),
                ),
                ("classic-load-balancer", case(CLASSIC), case("api: {loadBalancer: {class: Network}}")),
                ("classic-load-balancer", case(UNSET), case("{cloudProvider: gce, api: {loadBalancer: {}}}")),
                ("classic-load-balancer", private(), private().group("{role: APIServer, subnets: [b]}")),
                ("gossip-dns", gossip(case("{}")), gossip(dns("aws", "None"))),
                ("authorization-default", case("{}"), case("authorization: {alwaysAllow: {}}")),
                ("dns-topology", case("cloudProvider: azure"), gossip(case("cloudProvider: azure"))),
                ("dns-topology", dns("hetzner", "Public"), dns("hetzner", "None")),
                ("dns-topology", dns("scaleway", "Private"), dns("scaleway", "Public")),
                ("gossip-config", case("gossipConfig: {}"), case("gossipConfig: {}").kops(35, 36)),
                ("gossip-config", case("dnsControllerGossipConfig: {}"), case("{}")),
                (
                    "load-balancer-aws-only",
                    case("{cloudProvider: gce, api: {loadBalancer: {idleTimeoutSeconds: 9}}}").kops(35, 36),
                    case("{cloudProvider: gce, api: {loadBalancer: {idleTimeoutSeconds: 9}}}").kops(36, 37),
                ),
                (
                    "oidc-provider-store",
                    case("serviceAccountIssuerDiscovery: {enableAWSOIDCProvider: true}"),
                    case(
                        "serviceAccountIssuerDiscovery: {enableAWSOIDCProvider: true, discoveryStore: 's3://b'}",
                    ),
                ),
                ("nlb-security-group-override", case(OWN_GROUP).kops(30, 31), case(OWN_GROUP).kops(31, 32)),
            ],
        );
    }

    #[test]
    fn gossip_and_a_classic_load_balancer_are_warnings_until_they_are_errors() {
        let (balancer, dns) = ("classic-load-balancer", "gossip-dns");
        for (id, case) in [(balancer, case(CLASSIC)), (balancer, case(UNSET)), (dns, gossip(case("{}")))] {
            assert_eq!(case.clone().kops(35, 36).findings(id)[0].severity, Severity::Warning);
            let finding = case.kops(37, 37).findings(id).remove(0);
            assert_eq!((finding.severity, finding.release.as_str()), (Severity::Error, "1.37"));
        }
    }

    #[test]
    fn an_implied_load_balancer_is_unknown_without_the_groups() {
        assert!(case("subnets: [{name: a, type: Private}]").findings("classic-load-balancer")[0].unknown);
    }
}

//! Kubernetes' version skew policy, now and during the next step, and APIs that Kubernetes removes.

mod cloud_controller;

use kops_health::skew::{self, Agent, Skew, Span};

use crate::{
    check::Purpose,
    context::Upgrade,
    hit::{Hit, hits},
    live::Need,
    report::Severity,
    rule::{NO_RELEASE, Rule, When},
};

const POLICY: Option<&str> = Some("https://kubernetes.io/releases/version-skew-policy/");

/// The minors that the API servers run now.
fn api_server_minors(upgrade: &Upgrade) -> Option<Span> {
    Span::of(&upgrade.live.api_servers)
}

fn api_server_skew(upgrade: &Upgrade) -> Option<Hit> {
    let servers = api_server_minors(upgrade)?;
    // A target below every API server is a downgrade, which another rule reports.
    let some_are_past_target = (servers.oldest..servers.newest).contains(&upgrade.target_kubernetes());
    (servers.is_too_wide() || some_are_past_target).then(|| Hit::new("kube-apiserver", servers))
}

/// Hits on the kubelets or kube-proxies that break the policy now, or will while the first step of the path
/// rolls the control plane. Later steps need no check, because each step rolls every group.
///
/// `label` follows the group's name in a hit.
fn component_skew<'a>(
    upgrade: &Upgrade,
    label: &str,
    components: impl IntoIterator<Item = &'a Agent>,
) -> Vec<Hit> {
    let Some(servers_now) = api_server_minors(upgrade) else { return Vec::new() };
    let first_step = upgrade.target_kubernetes().min(servers_now.oldest + 1);
    let servers_during_step = Span { newest: servers_now.newest.max(first_step), ..servers_now };

    let mut found = Vec::new();
    for component in components {
        let mut hit = component_hit(component, label);
        if let Some(skew) = servers_now.judge(component) {
            if matches!(skew, Skew::Ahead { .. }) {
                hit = hit.with_remedy(format!(
                    "Roll the control plane first: `{} --instance-group-roles control-plane,apiserver --yes`",
                    upgrade.roll_command()
                ));
                if upgrade.purpose == Purpose::Reconcile && component.minor <= first_step {
                    hit = hit
                        .with_severity(Severity::Warning)
                        .with_remedy("Go on: the control plane is rolled first");
                }
            }
            found.push(hit.with_detail(format!("it is {skew}")));
        } else if let Some(skew) = servers_during_step.judge(component) {
            found.push(hit.with_detail(format!("after the next step it is {skew}")));
        }
    }
    found
}

fn component_hit(component: &Agent, label: &str) -> Hit {
    Hit::new(format!("InstanceGroup/{} {label}", component.group), format!("1.{}", component.minor))
}

/// Hits on the groups that would break the policy by launching an instance now. A control-plane instance
/// brings its own API server, so it is checked as an API server, and not as a kubelet.
fn next_instance_skew(upgrade: &Upgrade) -> Vec<Hit> {
    let Some(servers) = api_server_minors(upgrade) else { return Vec::new() };
    let (control_plane, workers): (Vec<_>, Vec<_>) =
        upgrade.live.next_instances.iter().partition(|next| next.serves_api);
    let mut found = Vec::new();
    for next in control_plane {
        // Servers that are too far apart already are reported by `apiserver-skew`.
        if !servers.is_too_wide() && servers.with(next.minor).is_too_wide() {
            let detail = format!("its API server would join others at {servers}");
            let remedy = "Set kubernetesVersion within one minor of every API server, and update the control plane again";
            found.push(component_hit(next, "next instance").with_detail(detail).with_remedy(remedy));
        }
    }
    found.extend(component_skew(upgrade, "next instance", workers));
    found
}

/// Hits on the APIs that clients still request, and that this upgrade removes.
fn removed_apis(upgrade: &Upgrade) -> Vec<Hit> {
    let removed =
        upgrade.live.deprecated_apis.iter().filter(|api| upgrade.crosses_kubernetes(api.removed_in));
    hits(removed.map(|api| {
        Hit::new(&api.name, format!("removed in Kubernetes 1.{}", api.removed_in))
            .with_release(api.removed_in)
    }))
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::Always,
        needs: &[Need::Nodes],
        message: "API servers must be within one minor of each other, and none newer than the target",
        remedy: "Bring the control plane to one minor first",
        link: POLICY,
        check: |upgrade| hits(api_server_skew(upgrade)),
        ..Rule::error("apiserver-skew", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Nodes],
        message: "A kubelet is outside the version skew policy",
        remedy: "Roll this group to the present Kubernetes version first",
        link: POLICY,
        check: |upgrade| component_skew(upgrade, "kubelet", &skew::kubelets(&upgrade.live.nodes)),
        ..Rule::error("kubelet-skew", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Nodes, Need::KubeProxies],
        message: "kube-proxy is outside the version skew policy",
        remedy: "Remove any kubeProxy.image pin, and roll this group to the present Kubernetes version first",
        link: POLICY,
        check: |upgrade| component_skew(upgrade, "kube-proxy", &upgrade.live.kube_proxies),
        ..Rule::error("kube-proxy-skew", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Nodes, Need::NextInstances],
        message: "An instance that this group launches, as an autoscaler may at any time, is outside the version skew policy",
        remedy: "Run `kops update cluster --yes` at the present Kubernetes version first",
        link: POLICY,
        check: next_instance_skew,
        ..Rule::error("next-instance-skew", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        message: "The pinned cloud controller manager must match Kubernetes' minor, and a pin does not follow an upgrade",
        remedy: "Move the pin with each minor, or remove it",
        link: POLICY,
        check: |upgrade| hits(cloud_controller::pinned(upgrade)),
        ..Rule::error("cloud-controller-pinned", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Workloads],
        message: "A cloud controller manager that kOps does not manage must match Kubernetes' minor",
        remedy: "Move its tag with each minor",
        link: POLICY,
        check: cloud_controller::self_managed,
        ..Rule::error("cloud-controller-running", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        message: "This kOps' default cloud controller manager is for another Kubernetes minor",
        remedy: "Nothing is required. To match, pin cloudControllerManager.image",
        link: POLICY,
        check: |upgrade| hits(cloud_controller::kops_default(upgrade)),
        ..Rule::info("cloud-controller-default", NO_RELEASE)
    },
    Rule {
        when: When::From,
        needs: &[Need::DeprecatedApis],
        message: "An API that the target removes was asked for since the answering API server started",
        remedy: "Find its callers in the audit log, by the annotation k8s.io/removed-release, and move them to its successor. A tool that lists every API is harmless",
        link: Some("https://kubernetes.io/docs/reference/using-api/deprecation-guide/"),
        check: removed_apis,
        ..Rule::warning("removed-api", 19)
    },
];

#[cfg(test)]
mod tests {
    use kops_model::version::Version;

    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };
    use crate::live::DeprecatedApi;

    const AWS: &str = "registry.k8s.io/provider-aws/cloud-controller-manager";

    /// A cluster whose API servers run `minors`, with an upgrade to Kubernetes `target`.
    fn servers(minors: &[u64], target: u64) -> Case {
        let mut case = case("{}").kubernetes(minors[0], target).with_live(Need::Nodes, &[]);
        case.live.api_servers = minors.iter().copied().map(Version::one).collect();
        case
    }

    /// A group whose kubelets, kube-proxy and next instance are all at `minor`.
    fn group(minor: u64, serves_api: bool, cluster: Case) -> Case {
        let kubelet = |node: &mut kops_model::node::Node| node.info.kubelet_version = format!("v1.{minor}.1");
        let mut case = cluster
            .group("{}")
            .node(kubelet)
            .node(kubelet)
            .with_live(Need::KubeProxies, &[])
            .with_live(Need::NextInstances, &[]);
        case.live.kube_proxies.insert(Agent { group: "g0".into(), minor, serves_api });
        case.live.next_instances = case.live.kube_proxies.clone();
        case
    }

    #[test]
    fn a_group_that_is_ahead_stops_reconcile_only_if_the_control_plane_will_not_catch_up() {
        let severity = |case: Case| case.findings("next-instance-skew")[0].severity;
        assert_eq!(severity(group(34, false, servers(&[33], 34))), Severity::Error);
        assert_eq!(severity(group(34, false, servers(&[33], 34)).for_reconcile()), Severity::Warning);
        assert_eq!(severity(group(34, false, servers(&[33], 33)).for_reconcile()), Severity::Error);
    }

    fn pinned(image: &str) -> Case {
        case(&format!("cloudControllerManager: {{image: '{image}'}}"))
    }

    fn runs(labels: &str, image: &str) -> Case {
        case("{}").workload(
            &format!("{{namespace: kube-system, labels: {labels}}}"),
            &format!("spec: {{containers: [{{image: '{image}'}}]}}"),
        )
    }

    /// A cluster in which a client requests an API that Kubernetes `removed` removes.
    fn requested_api(removed: &str, target: u64) -> Case {
        let mut case = case("{}").kops(31, 32).kubernetes(31, target).with_live(Need::DeprecatedApis, &[]);
        case.live.deprecated_apis.extend(DeprecatedApi::parse(&format!(
            r#"{}{{group="flowcontrol.apiserver.k8s.io",removed_release="{removed}",resource="flowschemas",subresource="",version="v1beta3"}} 1"#,
            DeprecatedApi::METRIC
        )));
        case
    }

    #[test]
    fn a_remedy_names_a_roll_that_works_on_the_cloud() {
        for (cloud, roll) in
            [("aws", "`kubectl kops-rolling-update "), ("azure", "`kops rolling-update cluster ")]
        {
            let ahead =
                group(34, false, servers(&[33], 34)).edit(|it| it["spec"]["cloudProvider"] = cloud.into());
            assert!(ahead.findings("kubelet-skew")[0].remedy.contains(roll));
        }
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let workers = |minor, target| group(minor, false, servers(&[33], target));
        let agents = ["kubelet-skew", "kube-proxy-skew", "next-instance-skew"].into_iter().flat_map(|id| {
            [
                (id, workers(34, 34), workers(33, 34)),
                (id, workers(30, 34), workers(30, 33)),
                (id, workers(29, 33), workers(31, 37)),
            ]
        });
        let vsphere = |minor| format!("registry.k8s.io/cloud-pv-vsphere/cloud-provider-vsphere:v1.{minor}.0");
        let gcp = |major| {
            pinned(&format!("registry.k8s.io/cloud-provider-gcp/cloud-controller-manager:v{major}.2.0"))
        };
        let others = [
            ("apiserver-skew", servers(&[32, 34], 34), servers(&[33, 34], 34)),
            ("apiserver-skew", servers(&[33, 34], 33), servers(&[33, 33], 33)),
            ("next-instance-skew", group(35, true, servers(&[33], 35)), group(34, true, servers(&[33], 34))),
            ("cloud-controller-pinned", pinned(&format!("{AWS}:v1.33.0")), pinned(&format!("{AWS}:v1.34.9"))),
            ("cloud-controller-pinned", gcp(35), gcp(34)),
            (
                "cloud-controller-pinned",
                gcp(32),
                pinned("hetznercloud/hcloud-cloud-controller-manager:v1.31.0"),
            ),
            ("cloud-controller-running", runs("{}", &vsphere(32)), runs("{}", &vsphere(34))),
            (
                "cloud-controller-running",
                runs("{}", &vsphere(35)),
                runs("{app.kubernetes.io/managed-by: kops}", &format!("{AWS}:v1.36.1")),
            ),
            ("cloud-controller-default", case("{}").kops(36, 37), case("{}").kops(35, 36)),
            ("removed-api", requested_api("1.32", 32), requested_api("1.32", 31)),
            ("removed-api", requested_api("1.32", 32), requested_api("", 32)),
        ];
        assert_rules_fire_and_miss(RULES, agents.chain(others));
    }

    #[test]
    fn a_group_is_named_once_and_told_what_to_roll_first() {
        let found = group(34, false, servers(&[33], 34)).findings("kubelet-skew");
        assert_eq!(
            found.iter().map(|it| (&*it.field, &*it.remedy)).collect::<Vec<_>>(),
            [(
                "InstanceGroup/g0 kubelet",
                "Roll the control plane first: `kubectl kops-rolling-update --instance-group-roles control-plane,apiserver --yes`"
            )]
        );
    }

    #[test]
    fn a_pin_is_a_warning_when_one_behind_or_unreadable_and_else_an_error() {
        let judged = ["v1.33.0", "v1.32.0", "v1.35.0", "latest"].map(|tag| {
            let found = pinned(&format!("{AWS}:{tag}")).findings("cloud-controller-pinned").remove(0);
            assert!(found.remedy.contains("v1.34.x"));
            (found.severity, found.unknown)
        });
        assert_eq!(
            judged,
            [
                (Severity::Warning, false),
                (Severity::Error, false),
                (Severity::Error, false),
                (Severity::Warning, true)
            ]
        );
        assert!(pinned("corp/ccm:v1.2.0").findings("cloud-controller-pinned")[0].unknown);
    }

    #[test]
    fn a_removed_api_is_named_with_its_version() {
        assert_eq!(
            requested_api("1.32", 32).findings("removed-api")[0].field,
            "flowcontrol.apiserver.k8s.io/v1beta3 flowschemas"
        );
    }
}

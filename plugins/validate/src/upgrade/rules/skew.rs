//! Versions that must keep close to the API servers', now and after the next step, and APIs that go.

use kops_health::{
    cloud_controller::Scheme,
    skew::{self, Agent, Skew, Span},
};

use super::{Hit, Need, Rule, Severity, Upgrade, When, hits};

const POLICY: Option<&str> = Some("https://kubernetes.io/releases/version-skew-policy/");

fn running(upgrade: &Upgrade) -> Option<Span> {
    Span::of(&upgrade.live.api_servers)
}

/// Judges `agents` against the API servers while the first step rolls them, which is stricter than
/// before it. Later steps do not count, since each step rolls every group.
fn out_of_step<'a>(upgrade: &Upgrade, what: &str, agents: impl IntoIterator<Item = &'a Agent>) -> Vec<Hit> {
    let Some(now) = running(upgrade) else { return Vec::new() };
    let next = Span { newest: now.newest.max(upgrade.target_kubernetes().min(now.oldest + 1)), ..now };
    let hit = |agent: &Agent| {
        let hit = Hit::new(format!("InstanceGroup/{} {what}", agent.group), format!("1.{}", agent.minor));
        Some(match (now.judge(agent), next.judge(agent)) {
            (Some(skew @ Skew::Ahead { .. }), _) => {
                hit.with_detail(format!("it is {skew}")).with_remedy(format!(
                    "Roll the control plane first: `{} --instance-group-roles control-plane,apiserver --yes`",
                    upgrade.roll_command()
                ))
            }
            (Some(skew), _) => hit.with_detail(format!("it is {skew}")),
            (None, skew) => hit.with_detail(format!("after the next step it is {}", skew?)),
        })
    };
    agents.into_iter().filter_map(hit).collect()
}

fn next_instances(upgrade: &Upgrade) -> Vec<Hit> {
    let (servers, workers): (Vec<_>, Vec<_>) =
        upgrade.live.next_instances.iter().partition(|it| it.serves_api);
    let skipping = servers.into_iter().filter_map(|next| {
        let now = running(upgrade).filter(|now| !now.is_too_wide() && now.with(next.minor).is_too_wide())?;
        let hit =
            Hit::new(format!("InstanceGroup/{} next instance", next.group), format!("1.{}", next.minor));
        let remedy =
            "Set kubernetesVersion within one minor of every API server, and update the control plane again";
        Some(hit.with_detail(format!("its API server would join others at {now}")).with_remedy(remedy))
    });
    hits(skipping.chain(out_of_step(upgrade, "next instance", workers)))
}

/// A hit if `image` is not for the target. One minor behind is allowed while an upgrade lasts.
fn controller(upgrade: &Upgrade, hit: Hit, image: &str, scheme: Scheme) -> Option<Hit> {
    let hit = hit.with_remedy(format!(
        "Use a {} tag once the control plane runs 1.{}",
        scheme.line(upgrade.target_kubernetes()),
        upgrade.target_kubernetes()
    ));
    match scheme.minor(image) {
        _ if scheme == Scheme::Own => None,
        None => Some(hit.unknown_because("its tag names no Kubernetes minor")),
        Some(minor) if minor == upgrade.target_kubernetes() => None,
        Some(minor) => {
            let severity =
                if minor + 1 == upgrade.target_kubernetes() { Severity::Warning } else { Severity::Error };
            Some(hit.with_severity(severity).with_detail(format!("it is for 1.{minor}")))
        }
    }
}

fn pinned_controller(upgrade: &Upgrade) -> Option<Hit> {
    let pin = upgrade.spec("cloudControllerManager.image");
    let (hit, image) = (pin.hit_if_set()?, pin.text());
    if let Some(scheme) = Scheme::of(&image) {
        return controller(upgrade, hit, &image, scheme);
    }
    let scheme = match () {
        () if upgrade.runs_on("gce") => Scheme::Major,
        () if ["aws", "azure", "openstack"].iter().any(|cloud| upgrade.runs_on(cloud)) => Scheme::Minor,
        () => return None,
    };
    // A renamed image may have versions of its own, so a mismatch proves nothing.
    controller(upgrade, hit, &image, scheme)
        .map(|hit| hit.unknown_because("the image is not one that we know"))
}

/// The Kubernetes minor of the image that the target kOps picks, where that does not follow Kubernetes.
fn default_controller(upgrade: &Upgrade) -> Option<(Scheme, u64)> {
    match upgrade.target_kops() {
        32 | 33 if upgrade.runs_on("aws") => Some((Scheme::Minor, upgrade.target_kubernetes().min(31))),
        35 if upgrade.runs_on("aws") => Some((Scheme::Minor, upgrade.target_kubernetes().min(34))),
        36.. if upgrade.runs_on("aws") => Some((Scheme::Minor, 36)),
        32 if upgrade.runs_on("gce") => Some((Scheme::Major, 33)),
        33 | 34 if upgrade.runs_on("gce") => Some((Scheme::Major, 34)),
        35.. if upgrade.runs_on("gce") => Some((Scheme::Major, 35)),
        37.. if upgrade.runs_on("azure") => Some((Scheme::Minor, 36)),
        _ => None,
    }
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::Always,
        needs: &[Need::Nodes],
        message: "API servers must be within one minor of each other, and none newer than the target",
        remedy: "Bring the control plane to one minor first",
        link: POLICY,
        check: |upgrade| {
            let is_bad = |now: &Span| {
                now.is_too_wide() || (now.oldest..now.newest).contains(&upgrade.target_kubernetes())
            };
            hits(running(upgrade).filter(is_bad).map(|now| Hit::new("kube-apiserver", now)))
        },
        ..Rule::error("apiserver-skew", 0)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Nodes],
        message: "A kubelet is outside the version skew policy",
        remedy: "Roll this group to the present Kubernetes version first",
        link: POLICY,
        check: |upgrade| out_of_step(upgrade, "kubelet", &skew::kubelets(&upgrade.live.nodes)),
        ..Rule::error("kubelet-skew", 0)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Nodes, Need::KubeProxies],
        message: "kube-proxy is outside the version skew policy",
        remedy: "Remove any kubeProxy.image pin, and roll this group to the present Kubernetes version first",
        link: POLICY,
        check: |upgrade| out_of_step(upgrade, "kube-proxy", &upgrade.live.kube_proxies),
        ..Rule::error("kube-proxy-skew", 0)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Nodes, Need::NextInstances],
        message: "An instance that this group launches, as an autoscaler may at any time, is outside the version skew policy",
        remedy: "Run `kops update cluster --yes` at the present Kubernetes version first",
        link: POLICY,
        check: next_instances,
        ..Rule::error("next-instance-skew", 0)
    },
    Rule {
        when: When::Always,
        message: "The pinned cloud controller manager must match Kubernetes' minor, and a pin does not follow an upgrade",
        remedy: "Move the pin with each minor, or remove it",
        link: POLICY,
        check: |upgrade| hits(pinned_controller(upgrade)),
        ..Rule::error("cloud-controller-pinned", 0)
    },
    Rule {
        when: When::Always,
        needs: &[Need::Workloads],
        message: "A cloud controller manager that kOps does not manage must match Kubernetes' minor",
        remedy: "Move its tag with each minor",
        link: POLICY,
        check: |upgrade| {
            let own =
                upgrade.live.workloads.iter().filter(|it| {
                    it.workload.namespace == "kube-system" && !it.from_kops && !it.scaled_to_zero
                });
            let images = own.flat_map(|it| it.images.iter().map(|image| (&it.workload, image)));
            hits(images.filter_map(|(workload, image)| {
                controller(upgrade, Hit::new(workload, image), image, Scheme::of(image)?)
            }))
        },
        ..Rule::error("cloud-controller-running", 0)
    },
    Rule {
        when: When::Always,
        message: "This kOps' default cloud controller manager is for another Kubernetes minor",
        remedy: "Nothing is required. To match, pin cloudControllerManager.image",
        link: POLICY,
        check: |upgrade| {
            let other =
                default_controller(upgrade).filter(|(_, minor)| *minor != upgrade.target_kubernetes());
            hits(upgrade.spec("cloudControllerManager.image").hit_if_unset().zip(other).map(
                |(hit, (scheme, minor))| {
                    let remedy = format!(
                        "Nothing is required. To match, pin a {} tag",
                        scheme.line(upgrade.target_kubernetes())
                    );
                    hit.with_detail(format!("it is for 1.{minor}")).with_remedy(remedy)
                },
            ))
        },
        ..Rule::info("cloud-controller-default", 0)
    },
    Rule {
        when: When::From,
        needs: &[Need::DeprecatedApis],
        message: "An API that the target removes was asked for since the answering API server started",
        remedy: "Find its callers in the audit log, by the annotation k8s.io/removed-release, and move them to its successor. A tool that lists every API is harmless",
        link: Some("https://kubernetes.io/docs/reference/using-api/deprecation-guide/"),
        check: |upgrade| {
            let removed =
                upgrade.live.deprecated_apis.iter().filter(|it| upgrade.crosses_kubernetes(it.removed_in));
            hits(removed.map(|it| {
                Hit::new(&it.api, format!("removed in Kubernetes 1.{}", it.removed_in))
                    .with_release(it.removed_in)
            }))
        },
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
    use crate::upgrade::live::DeprecatedApi;

    const AWS: &str = "registry.k8s.io/provider-aws/cloud-controller-manager";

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

    fn pinned(image: &str) -> Case {
        case(&format!("cloudControllerManager: {{image: '{image}'}}"))
    }

    fn runs(labels: &str, image: &str) -> Case {
        case("{}").workload(
            &format!("{{namespace: kube-system, labels: {labels}}}"),
            &format!("spec: {{containers: [{{image: '{image}'}}]}}"),
        )
    }

    fn asked(removed: &str, target: u64) -> Case {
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
            [("aws", "`kubectl kops-rolling-update "), ("gce", "`kops rolling-update cluster ")]
        {
            let ahead =
                group(34, false, servers(&[33], 34)).edit(|it| it["spec"]["cloudProvider"] = cloud.into());
            assert!(ahead.findings("kubelet-skew")[0].remedy.contains(roll));
        }
    }

    #[test]
    fn each_rule_fires_and_just_misses() {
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
            ("removed-api", asked("1.32", 32), asked("1.32", 31)),
            ("removed-api", asked("1.32", 32), asked("", 32)),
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
            asked("1.32", 32).findings("removed-api")[0].field,
            "flowcontrol.apiserver.k8s.io/v1beta3 flowschemas"
        );
    }
}

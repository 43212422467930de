use super::{
    super::testing::{Case, assert_rules_fire_and_miss, case},
    *,
};

fn pod(spec: &str) -> Case {
    case("{}").workload("name: a", &format!("spec: {spec}"))
}

fn affinity(terms: &[(&str, &str)]) -> Case {
    let terms: Vec<_> = terms
        .iter()
        .map(|(key, op)| format!("{{matchExpressions: [{{key: {key}, operator: {op}}}]}}"))
        .collect();
    let required = format!(
        "requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{}]}}",
        terms.join(",")
    );
    pod(&format!("{{affinity: {{nodeAffinity: {{{required}}}}}}}"))
}

fn balancers(names: &[&str], last_kops: u64) -> Case {
    let mut case = case("api: {loadBalancer: {class: Network}}").with_live(Need::LoadBalancers, &[]);
    case.live.outdated_balancers = names.iter().map(ToString::to_string).collect();
    case.live.last_kops = Some(Version::one(last_kops));
    case
}

#[test]
fn each_rule_fires_and_has_a_near_miss() {
    let with_live = |need, objects: &[&str]| case("{}").with_live(need, objects);
    let selects = |label: &str| pod(&format!("{{nodeSelector: {{{label}: ''}}}}"));
    let tolerates = |list: &str| pod(&format!("{{tolerations: [{{key: {MASTER}}}, {list}]}}"));
    let pool = |cidr: &str| {
        let pool = format!("{{metadata: {{name: p}}, spec: {{cidr: {cidr}}}}}");
        with_live(Need::CalicoPools, &[&pool])
            .with_live(Need::CompletedSpec, &["serviceClusterIPRange: 100.64.0.0/13"])
    };
    let calico = |name: &str| case("networking: {calico: {}}").workload(&format!("name: {name}"), "{}");
    let named = |spec, name: &str| case(spec).group("{}").node(|node| node.name = name.into());
    let nfs = |group| pod("{}").with_live(Need::NfsVolumes, &["data"]).group(group);
    let cinder = |objects| case("cloudProvider: openstack").with_live(Need::SnapshotApi, objects);
    let kubelet =
        |provider: &str| format!("{{kubernetesVersion: 1.32.1, kubelet: {{cloudProvider: {provider}}}}}");
    let karpenter = |tag: &str| {
        let template =
            format!("spec: {{containers: [{{image: 'public.ecr.aws/karpenter/controller:{tag}'}}]}}");
        case("karpenter: {enabled: true}").workload("name: karpenter", &template)
    };
    let record = |version: &str| {
        let note =
            format!(r#"metadata: {{annotations: {{addons.k8s.io/core: '{{"version":"{version}"}}'}}}}"#);
        with_live(Need::SystemNamespace, &[&note])
    };
    let budget = |share: &str| with_live(Need::DnsBudget, &[&format!("spec: {{maxUnavailable: {share}}}")]);
    let alpha = "metadata: {annotations: {scheduler.alpha.kubernetes.io/tolerations: '[]'}}";
    let tainted =
        pod("{}").group("{}").node(|node| _ = node.annotations.insert(ALPHA_TAINTS.into(), "[]".into()));
    let external = "cloudControllerManager: {}";
    assert_rules_fire_and_miss(
        RULES,
        [
            (
                "kube-dns-configmap",
                with_live(Need::DnsConfigMap, &[]),
                with_live(Need::DnsConfigMap, &["{}"]),
            ),
            (
                "alpha-scheduling",
                case("{}").workload("{}", alpha),
                case("{}").workload("labels: {k8s-addon: dns}", alpha),
            ),
            ("alpha-scheduling", selects(ROLE), selects(MASTER)),
            ("alpha-scheduling", tainted, pod("{}")),
            ("calico-pool-overlap", pool("100.64.0.0/10"), pool("100.96.0.0/11")),
            ("calico-srcdst", calico("k8s-ec2-srcdst"), calico("calico-kube-controllers")),
            ("ebs-csi-binding", with_live(Need::EbsCsiBinding, &["{}"]), with_live(Need::EbsCsiBinding, &[])),
            ("node-names", named(external, "ip-10-0-0-1"), named("{}", "ip-10-0-0-1")),
            ("node-names", named("{}", "ip-10-0-0-1").kops(23, 24), named(external, "i-0a")),
            ("role-selector", selects(MASTER), selects(CONTROL_PLANE)),
            ("role-selector", selects(ROLE), selects(ROLE).group(&format!("nodeLabels: {{{ROLE}: node}}"))),
            (
                "role-selector",
                affinity(&[(MASTER, "Exists")]),
                affinity(&[(MASTER, "Exists"), (CONTROL_PLANE, "Exists")]),
            ),
            ("role-selector", affinity(&[(ROLE, "In")]), affinity(&[(MASTER, "DoesNotExist")])),
            ("master-toleration", tolerates(""), tolerates(&format!("{{key: {CONTROL_PLANE}}}"))),
            (
                "master-toleration",
                tolerates("{operator: Exists, effect: NoExecute}"),
                tolerates("{operator: Exists}"),
            ),
            ("nfs-client", nfs("packages: [git]"), nfs("packages: [nfs-common]")),
            (
                "nfs-client",
                pod("{volumes: [{nfs: {}}]}").with_live(Need::NfsVolumes, &[]),
                pod("{}").with_live(Need::NfsVolumes, &[]),
            ),
            ("cinder-snapshots", cinder(&["{}"]), cinder(&[])),
            ("nlb-security-group", balancers(&["api"], 28), balancers(&[], 28)),
            (
                "nlb-security-group",
                case("api: {loadBalancer: {class: Network}}"),
                case("api: {loadBalancer: {class: Classic}}"),
            ),
            ("nlb-leftover", balancers(&["api"], 29), balancers(&["api"], 28)),
            ("in-tree-provider", case(&kubelet("aws")), case(&kubelet("external"))),
            (
                "in-tree-provider-applied",
                with_live(Need::CompletedSpec, &[&kubelet("azure")]),
                with_live(Need::CompletedSpec, &[&kubelet("external")]),
            ),
            ("karpenter-reinstall", karpenter("v0.31.3"), karpenter("1.8.1")),
            ("addon-record", record("1.4.0"), record("9.99.0")),
            ("coredns-budget", budget("50%"), budget("33%")),
            ("coredns-budget", case("{}"), case("kubeDNS: {provider: KubeDNS}")),
        ],
    );
}

#[test]
fn offline_the_rules_of_1_6_say_what_to_look_for() {
    for id in ["kube-dns-configmap", "alpha-scheduling"] {
        assert!(case("{}").findings(id)[0].unknown);
    }
}

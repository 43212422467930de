//! Operating systems that kOps drops, and what etcd's image volumes need of a control-plane machine.

mod image_volumes;
mod os;

use self::os::{REMOVALS, System};
use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    live::Need,
    report::Severity,
    rule::{Rule, When},
};

/// The groups that name their image. Bastions are left out, since they do not run Kubernetes.
fn groups_with_image<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = Field<'a>> {
    upgrade
        .groups()
        .into_iter()
        .filter(|group| group.at("spec.image").is_set() && !group.at("spec.role").equals("Bastion"))
}

/// The systems of those groups, each with a hit on the place that names it.
fn systems_in_use(upgrade: &Upgrade) -> impl Iterator<Item = (System, Hit)> {
    groups_with_image(upgrade).flat_map(|group| os::of_group(upgrade, &group))
}

/// Hits on the groups that run `wanted`.
fn groups_running(upgrade: &Upgrade, wanted: System) -> impl Iterator<Item = Hit> {
    systems_in_use(upgrade).filter(move |(system, _)| *system == wanted).map(|(_, hit)| hit)
}

fn removed_systems(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for (system, hit) in systems_in_use(upgrade) {
        if let Some(end) = system.end_of_support()
            && end.removed_in <= upgrade.target_kops()
        {
            found.push(hit.with_release(end.removed_in));
        }
    }
    // A group whose system is not known is at risk only if this upgrade removes some system.
    if let Some(release) = REMOVALS.into_iter().rfind(|minor| upgrade.crosses_kops(*minor)) {
        for group in groups_with_image(upgrade).filter(|group| os::of_group(upgrade, group).is_empty()) {
            let hit = group
                .at("spec.image")
                .hit()
                .with_release(release)
                .with_remedy("Check its system against the release notes")
                .unknown_because("neither the image's name nor a Node tells its system");
            found.push(hit);
        }
    }
    found
}

/// Hits on the systems that this upgrade deprecates, and does not yet remove.
fn deprecated_systems(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for (system, hit) in systems_in_use(upgrade) {
        if let Some(end) = system.end_of_support()
            && upgrade.crosses_kops(end.deprecated_in)
            && upgrade.target_kops() < end.removed_in
        {
            found.push(
                hit.with_release(end.deprecated_in).with_detail(format!("1.{} removes it", end.removed_in)),
            );
        }
    }
    found
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps no longer supports this operating system",
        remedy: "Change the group's image, and roll the group, before upgrading kOps",
        check: removed_systems,
        ..Rule::error("os-removed", 18)
    },
    Rule {
        when: When::From,
        message: "kOps deprecates this operating system",
        remedy: "Change the group's image",
        check: deprecated_systems,
        ..Rule::warning("os-deprecated", 17)
    },
    Rule {
        message: "kOps does not support Cilium on the kernel of RHEL 8",
        remedy: "Change the image to one with a newer kernel",
        only_if: |upgrade| upgrade.spec("networking.cilium").is_set(),
        check: |upgrade| {
            // A cluster that already runs this way with kOps 1.22 or later evidently works.
            let severity = if upgrade.crosses_kops(22) { Severity::Error } else { Severity::Warning };
            hits(groups_running(upgrade, System::Rhel(8)).map(|hit| hit.with_severity(severity)))
        },
        ..Rule::error("cilium-rhel8", 22)
    },
    Rule {
        when: When::Through(28),
        message: "The Amazon VPC CNI does not work on Ubuntu 22.04 with this kOps",
        remedy: "Use kOps 1.29, or another image until then",
        only_if: |upgrade| upgrade.spec("networking.amazonvpc").is_set(),
        check: |upgrade| hits(groups_running(upgrade, System::Ubuntu(2204))),
        ..Rule::error("amazonvpc-ubuntu", 27)
    },
    Rule {
        message: "etcd is mounted from image volumes, and cannot start where the kubelet has them off",
        remedy: "Remove the ImageVolume feature gate, so that kOps turns it on",
        only_if: image_volumes::are_used,
        check: image_volumes::disabled_gates,
        ..Rule::error("image-volume-gate", 34)
    },
    Rule {
        message: "etcd is mounted from image volumes, which need containerd 2.1 on the control plane",
        remedy: "Give the control plane containerd 2.1 or later",
        only_if: image_volumes::are_used,
        check: image_volumes::old_containerd_in_specs,
        ..Rule::error("image-volume-containerd", 34)
    },
    Rule {
        needs: &[Need::Nodes],
        message: "etcd is mounted from image volumes, which this control-plane Node's containerd lacks",
        remedy: "Roll the control plane onto containerd 2.1 or later first. On Flatcar or COS, or with skipInstall, that takes a newer image",
        only_if: image_volumes::are_used,
        check: image_volumes::old_containerd_on_nodes,
        ..Rule::error("image-volume-node", 34)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    const GATE: &str = "{featureGates: {ImageVolume: 'false'}}";

    fn image(spec: &str, image: &str) -> Case {
        case(spec).group(&format!("image: '{image}'"))
    }

    fn master(spec: &str, group: &str) -> Case {
        case(spec).group(&format!("{{role: Master, {group}}}")).kops(36, 37)
    }

    fn running(case: Case, containerd: &str) -> Case {
        case.node(|node| node.info.container_runtime_version = format!("containerd://{containerd}"))
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let focal = || image("{}", "ubuntu-focal");
        let on = |case: Case, os: &str| case.node(|node| node.info.os_image = os.into()).kops(35, 36);
        let (cilium, vpc) = ("networking: {cilium: {}}", "networking: {amazonvpc: {}}");
        let off = &format!("masterKubelet: {GATE}");
        let old = "containerd: {version: 1.7.28}";
        assert_rules_fire_and_miss(
            RULES,
            [
                ("os-removed", focal().kops(35, 36), focal().kops(34, 35)),
                (
                    "os-removed",
                    on(image("{}", "ami-1"), "Amazon Linux 2"),
                    on(image("{}", "ami-1"), "Amazon Linux 2023"),
                ),
                ("os-removed", focal().kops(36, 37), on(image("{}", "ubuntu-noble"), "Ubuntu 20.04.6 LTS")),
                ("os-deprecated", focal().kops(34, 35), focal().kops(33, 34)),
                ("cilium-rhel8", image(cilium, "RHEL-8.4"), image(cilium, "RHEL-9.0")),
                ("amazonvpc-ubuntu", image(vpc, "jammy"), image(vpc, "jammy").kops(28, 29)),
                ("image-volume-gate", master(off, ""), master(&format!("kubelet: {GATE}"), "")),
                (
                    "image-volume-gate",
                    case(off).kops(36, 37),
                    master(off, "kubelet: {featureGates: {ImageVolume: 'true'}}"),
                ),
                (
                    "image-volume-gate",
                    master("{}", &format!("kubelet: {GATE}")),
                    master("{}", "").group(&format!("kubelet: {GATE}")),
                ),
                (
                    "image-volume-gate",
                    master(off, "").kops(33, 34),
                    master(off, "").kops(33, 34).kubernetes(32, 32),
                ),
                ("image-volume-containerd", master("{}", old).kops(34, 35), master(old, old).kops(34, 35)),
                (
                    "image-volume-node",
                    running(master("{}", ""), "1.7.24~ds1"),
                    running(master("{}", ""), "2.1.0"),
                ),
                (
                    "image-volume-node",
                    running(master("{}", ""), "2.0.5"),
                    running(master("{}", "").group("{}"), "1.7.28"),
                ),
            ],
        );
    }

    #[test]
    fn an_image_that_tells_nothing_is_unknown_only_across_a_removal() {
        assert!(image("{}", "ami-1").kops(35, 36).findings("os-removed")[0].unknown);
        assert_eq!(image("{}", "ami-1").kops(36, 37).findings("os-removed"), []);
    }

    #[test]
    fn a_systems_own_containerd_is_unknown_until_a_node_tells() {
        let flatcar = || master("{}", "image: Flatcar-stable");
        assert!(flatcar().findings("image-volume-containerd")[0].unknown);
        assert_eq!(running(flatcar(), "2.1.4").findings("image-volume-containerd"), []);
    }

    #[test]
    fn an_old_containerd_is_only_a_warning_where_the_roll_replaces_it() {
        let severity = |group, applied: &str| {
            let case = master("{}", group)
                .with_live(Need::CompletedSpec, &[&format!("containerd: {{version: {applied}}}")]);
            running(case, "1.7.28").findings("image-volume-node")[0].severity
        };
        assert_eq!(severity("", "1.7.28"), Severity::Warning);
        assert_eq!(severity("", "2.1.4"), Severity::Error);
        assert_eq!(severity("containerd: {skipInstall: true}", "1.7.28"), Severity::Error);

        let resumed = master("{}", "").with_live(Need::CompletedSpec, &["containerd: {version: 2.1.4}"]);
        let findings = running(resumed, "1.7.28").for_reconcile().findings("image-volume-node");
        assert_eq!(findings[0].severity, Severity::Warning);
    }

    #[test]
    fn the_name_of_an_image_id_counts_before_what_the_nodes_run() {
        let findings = |name: &str| {
            let mut case = image("{}", "ami-1").node(|node| node.info.os_image = "Amazon Linux 2".into());
            case.live.image_names.insert("ami-1".into(), name.into());
            case.kops(35, 36).findings("os-removed")
        };
        assert_eq!(findings("ubuntu-focal")[0].value, "ami-1 (ubuntu-focal)");
        assert_eq!(findings("ubuntu-noble"), []);
        assert_eq!(findings("golden-image")[0].value, "Amazon Linux 2");
    }
}

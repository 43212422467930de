//! Operating systems that kOps drops, and what etcd's image volumes need of a control-plane machine.

mod os;

use std::collections::BTreeSet;

use kops_model::version::{CONTAINERD_FOR_IMAGE_VOLUMES, Version};

use self::os::{REMOVALS, System};
use super::{Hit, Need, Rule, Severity, Upgrade, When, hits};
use crate::upgrade::field::Field;

/// The systems of a group. Its image decides, since the roll brings that; its Nodes speak for an image
/// whose name tells nothing.
fn systems_of(upgrade: &Upgrade, group: &Field) -> Vec<(System, Hit)> {
    let (name, image) = (group.at("metadata.name").text(), group.at("spec.image"));
    if let Some(os) = System::of(&image.text()) {
        return vec![(os, image.hit())];
    }
    let seen: BTreeSet<_> =
        upgrade.live.nodes_of(&name).map(|node| &node.info.os_image).filter(|it| !it.is_empty()).collect();
    let hit = |text| Hit::new(format!("InstanceGroup/{name} osImage"), text);
    seen.into_iter().map(|text| (System::of(text).unwrap_or(System::Other), hit(text))).collect()
}

/// The groups with an image of their own choice that become Nodes.
fn with_image<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = Field<'a>> {
    upgrade
        .groups()
        .into_iter()
        .filter(|group| group.at("spec.image").is_set() && !group.at("spec.role").equals("Bastion"))
}

fn on_systems(upgrade: &Upgrade, judge: impl Fn(System, Hit) -> Option<Hit>) -> Vec<Hit> {
    with_image(upgrade)
        .flat_map(|group| systems_of(upgrade, &group))
        .filter_map(|(os, hit)| judge(os, hit))
        .collect()
}

fn removed(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = on_systems(upgrade, |os, hit| {
        os.end().filter(|end| end.1 <= upgrade.target_kops()).map(|end| hit.with_release(end.1))
    });
    if let Some(release) = REMOVALS.into_iter().rfind(|minor| upgrade.crosses_kops(*minor)) {
        found.extend(with_image(upgrade).filter(|group| systems_of(upgrade, group).is_empty()).map(
            |group| {
                let hit = group
                    .at("spec.image")
                    .hit()
                    .with_release(release)
                    .with_remedy("Check its system against the release notes");
                hit.unknown_because("neither the image's name nor a Node tells its system")
            },
        ));
    }
    found
}

fn is_before_2_1(version: &str) -> Option<bool> {
    Some(Version::of_package(version)?.numbers() < CONTAINERD_FOR_IMAGE_VOLUMES)
}

/// Whether the target mounts etcd from image volumes. Before 1.37 kOps does so only where the cluster's
/// own containerd version allows it.
fn mounts_images(upgrade: &Upgrade) -> bool {
    upgrade.target_kops() >= 37
        || upgrade.target_kubernetes() >= 33
            && is_before_2_1(&upgrade.spec("containerd.version").text()) != Some(true)
}

/// The groups that will mount them.
fn mounting_images<'a>(upgrade: &Upgrade<'a>) -> Vec<Field<'a>> {
    let is_control_plane =
        |group: &Field| matches!(&*group.at("spec.role").text(), "Master" | "ControlPlane");
    upgrade.groups().into_iter().filter(|group| mounts_images(upgrade) && is_control_plane(group)).collect()
}

/// kOps overrides the gate in `spec.kubelet`, but not in `masterKubelet` or in a group.
fn closed_gates(upgrade: &Upgrade) -> Vec<Hit> {
    let shared = upgrade.spec("masterKubelet.featureGates.ImageVolume");
    let own =
        upgrade.control_plane_specs().into_iter().map(|group| group.at("kubelet.featureGates.ImageVolume"));
    let mut gates: Vec<_> = own.map(|gate| Some(gate).filter(Field::is_set)).collect();
    if gates.is_empty() {
        gates.push(None);
    }
    let in_force = gates.iter().map(|gate| gate.as_ref().unwrap_or(&shared));
    hits(in_force.filter_map(|gate| gate.hit_if(gate.is_false() && mounts_images(upgrade))))
}

/// The setting by which a group runs another containerd than the version that kOps installs.
fn own_containerd(upgrade: &Upgrade, group: &Field) -> Option<Hit> {
    let setting =
        |path: &str| Some(group.key("spec").at(path)).filter(Field::is_set).unwrap_or(upgrade.spec(path));
    let skip = setting("containerd.skipInstall");
    let built_in = systems_of(upgrade, group)
        .into_iter()
        .find(|(os, _)| matches!(os, System::Flatcar | System::ContainerOs));
    skip.hit_if(skip.is_true())
        .or(setting("containerd.packages").hit_if_set())
        .or(built_in.map(|(_, hit)| hit))
}

fn containerd_in_spec(upgrade: &Upgrade, group: &Field) -> Option<Hit> {
    match own_containerd(upgrade, group) {
        Some(_) if upgrade.live.nodes_of(&group.at("metadata.name").text()).next().is_some() => None,
        Some(hit) => {
            Some(hit.unknown_because(
                "kOps does not choose this group's containerd, and no Node tells its version",
            ))
        }
        None => {
            // From 1.37 such a pin is refused in any group, which another rule reports.
            let pin = group.at("spec.containerd.version");
            pin.hit_if(upgrade.target_kops() < 37 && is_before_2_1(&pin.text()) == Some(true))
        }
    }
}

fn containerd_on_nodes(upgrade: &Upgrade, group: &Field) -> Vec<Hit> {
    let applied = Field::new("", Some(upgrade.live.completed_spec())).at("containerd.version").text();
    let roll_replaces_it = own_containerd(upgrade, group).is_none() && is_before_2_1(&applied) == Some(true);
    let name = group.at("metadata.name").text();
    let old = upgrade.live.nodes_of(&name).filter_map(|node| {
        let runtime = &node.info.container_runtime_version;
        let hit = (node.containerd()?.numbers() < CONTAINERD_FOR_IMAGE_VOLUMES)
            .then(|| Hit::new(format!("Node/{}", node.name), runtime))?;
        Some(match roll_replaces_it {
            true => hit.with_severity(Severity::Warning).with_remedy(
                "Roll the control plane right after the update, which brings a newer containerd",
            ),
            false => hit,
        })
    });
    old.collect()
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps no longer supports this operating system",
        remedy: "Change the group's image, and roll the group, before upgrading kOps",
        check: removed,
        ..Rule::error("os-removed", 18)
    },
    Rule {
        when: When::From,
        message: "kOps deprecates this operating system",
        remedy: "Change the group's image",
        check: |upgrade| {
            on_systems(upgrade, |os, hit| {
                let (deprecated, removed) =
                    os.end().filter(|end| upgrade.crosses_kops(end.0) && upgrade.target_kops() < end.1)?;
                Some(hit.with_release(deprecated).with_detail(format!("1.{removed} removes it")))
            })
        },
        ..Rule::warning("os-deprecated", 17)
    },
    Rule {
        message: "kOps does not support Cilium on the kernel of RHEL 8",
        remedy: "Change the image to one with a newer kernel",
        check: |upgrade| {
            // A cluster that is past 1.22 has shown that it gets by.
            let severity = if upgrade.crosses_kops(22) { Severity::Error } else { Severity::Warning };
            on_systems(upgrade, |os, hit| {
                (os == System::Rhel(8) && upgrade.spec("networking.cilium").is_set())
                    .then(|| hit.with_severity(severity))
            })
        },
        ..Rule::error("cilium-rhel8", 22)
    },
    Rule {
        when: When::Through(28),
        message: "The Amazon VPC CNI does not work on Ubuntu 22.04 with this kOps",
        remedy: "Use kOps 1.29, or another image until then",
        check: |upgrade| {
            on_systems(upgrade, |os, hit| {
                (os == System::Ubuntu(2204) && upgrade.spec("networking.amazonvpc").is_set()).then_some(hit)
            })
        },
        ..Rule::error("amazonvpc-ubuntu", 27)
    },
    Rule {
        message: "etcd is mounted from image volumes, and cannot start where the kubelet has them off",
        remedy: "Remove the ImageVolume feature gate, so that kOps turns it on",
        check: closed_gates,
        ..Rule::error("image-volume-gate", 34)
    },
    Rule {
        message: "etcd is mounted from image volumes, which need containerd 2.1 on the control plane",
        remedy: "Give the control plane containerd 2.1 or later",
        check: |upgrade| {
            hits(mounting_images(upgrade).iter().filter_map(|group| containerd_in_spec(upgrade, group)))
        },
        ..Rule::error("image-volume-containerd", 34)
    },
    Rule {
        needs: &[Need::Nodes],
        message: "etcd is mounted from image volumes, which this control-plane Node's containerd lacks",
        remedy: "Roll the control plane onto containerd 2.1 or later first. On Flatcar or COS, or with skipInstall, that takes a newer image",
        check: |upgrade| {
            let mut found =
                hits(mounting_images(upgrade).iter().flat_map(|group| containerd_on_nodes(upgrade, group)));
            // A Node whose group is not known is found once for each group that it may be in.
            let mut seen = BTreeSet::new();
            found.retain(|hit| seen.insert((hit.field.clone(), hit.remedy.clone())));
            found
        },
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
    fn each_rule_fires_and_just_misses() {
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
    }
}

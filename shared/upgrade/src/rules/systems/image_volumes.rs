//! From 1.34, kOps mounts the etcd binaries from image volumes. A control-plane machine then needs the
//! kubelet's `ImageVolume` feature gate and containerd 2.1, or etcd does not start.

use std::collections::BTreeSet;

use kops_model::version::{CONTAINERD_FOR_IMAGE_VOLUMES, Version};

use super::os::{self, System};
use crate::{
    check::Purpose,
    context::{Upgrade, is_control_plane},
    field::Field,
    hit::{Hit, hits},
    report::Severity,
};

/// Whether the target kOps uses image volumes for this cluster. Before 1.37 it does so only with
/// Kubernetes 1.33 or later, and not if the Cluster pins an older containerd.
pub(super) fn are_used(upgrade: &Upgrade) -> bool {
    upgrade.target_kops() >= 37
        || (upgrade.target_kubernetes() >= 33 && !is_old_containerd(&upgrade.spec("containerd.version")))
}

/// Hits on the settings that turn the feature gate off on the control plane. kOps overrides the gate in
/// `spec.kubelet`, but not in `masterKubelet` or in a group.
pub(super) fn disabled_gates(upgrade: &Upgrade) -> Vec<Hit> {
    let cluster_gate = upgrade.spec("masterKubelet.featureGates.ImageVolume");
    let mut gates: Vec<_> = upgrade
        .control_plane_specs()
        .iter()
        .map(|group| group.at("kubelet.featureGates.ImageVolume").or(cluster_gate.clone()))
        .collect();
    if gates.is_empty() {
        gates.push(cluster_gate);
    }
    hits(gates.iter().filter_map(|gate| gate.hit_if(gate.is_false())))
}

/// Hits on the control-plane groups whose specs give them an old containerd, or one of unknown version.
pub(super) fn old_containerd_in_specs(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for group in control_plane_groups(upgrade) {
        if let Some(hit) = unmanaged_containerd(upgrade, &group) {
            // If the group has Nodes, `old_containerd_on_nodes` checks the version that they report.
            if upgrade.live.nodes_of(&group.at("metadata.name").text()).next().is_none() {
                let why = "kOps does not choose this group's containerd, and no Node tells its version";
                found.push(hit.unknown_because(why));
            }
        } else if upgrade.target_kops() < 37 {
            // From 1.37 kOps refuses an old pin in any group, which `containerd-too-old` reports.
            let pin = group.at("spec.containerd.version");
            found.extend(pin.hit_if(is_old_containerd(&pin)));
        }
    }
    found
}

/// Hits on the control-plane Nodes that run an old containerd.
pub(super) fn old_containerd_on_nodes(upgrade: &Upgrade) -> Vec<Hit> {
    // A `reconcile` that is run again finds the new containerd applied already, and still has to roll.
    let update_brings_new_one = upgrade.purpose == Purpose::Reconcile
        || is_old_containerd(&upgrade.completed_spec("containerd.version"));
    let mut found = Vec::new();
    for group in control_plane_groups(upgrade) {
        let roll_replaces_it = update_brings_new_one && unmanaged_containerd(upgrade, &group).is_none();
        for node in upgrade.live.nodes_of(&group.at("metadata.name").text()) {
            if node.containerd().is_none_or(|version| version.numbers() >= CONTAINERD_FOR_IMAGE_VOLUMES) {
                continue;
            }
            let mut hit = Hit::new(format!("Node/{}", node.name), &node.info.container_runtime_version);
            if roll_replaces_it {
                hit = hit.with_severity(Severity::Warning).with_remedy(
                    "Roll the control plane right after the update, which brings a newer containerd",
                );
            }
            found.push(hit);
        }
    }
    // A Node whose group is not known was found once for each group that it may be in.
    let mut seen = BTreeSet::new();
    found.retain(|hit| seen.insert((hit.field.clone(), hit.remedy.clone())));
    found
}

/// Whether `field` holds a containerd version that cannot mount image volumes.
fn is_old_containerd(field: &Field) -> bool {
    Version::of_package(&field.text()).is_some_and(|version| version.numbers() < CONTAINERD_FOR_IMAGE_VOLUMES)
}

fn control_plane_groups<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = Field<'a>> {
    upgrade.groups().into_iter().filter(|group| is_control_plane(&group.key("spec")))
}

/// If kOps does not choose a group's containerd, a hit on the reason: `skipInstall`, custom packages, or an
/// operating system that ships its own.
fn unmanaged_containerd(upgrade: &Upgrade, group: &Field) -> Option<Hit> {
    let effective = |path: &str| group.key("spec").at(path).or(upgrade.spec(path));
    let built_in = os::of_group(upgrade, group)
        .into_iter()
        .find(|(system, _)| matches!(system, System::Flatcar | System::ContainerOs))
        .map(|(_, hit)| hit);
    effective("containerd.skipInstall")
        .hit_if_true()
        .or(effective("containerd.packages").hit_if_set())
        .or(built_in)
}

//! Finds the persistent volumes whose data is on a node that the roll replaces.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{NodeName, pod::Pod, scheduling::BoundVolume};

use super::{Forecast, places::Places, pods::Pods};
use crate::blocker::{Blocker, Kind};

/// Adds a blocker for data that is sure to be lost, and a warning for data that may be. Returns the claims
/// that got a blocker.
pub(super) fn find<'a>(
    places: &Places<'_>,
    pods: &Pods<'_>,
    volumes: &'a [BoundVolume],
    forecast: &mut Forecast,
) -> BTreeSet<&'a str> {
    let (mut users, mut ephemeral) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
    for (pod, needs) in pods.all() {
        for claim in &needs.claims {
            users.entry(claim.as_str()).or_default().push(pod);
        }
        ephemeral.extend(needs.ephemeral_volumes.iter().map(|name| format!("{pod}-{name}")));
    }
    let mut lost = BTreeSet::new();
    for volume in volumes.iter().filter(|volume| !ephemeral.contains(&volume.claim)) {
        let users = users.get(volume.claim.as_str()).map_or(&[][..], Vec::as_slice);
        let (name, claim) = (&volume.name, format!("PersistentVolumeClaim {}", volume.claim));
        match whereabouts(places, volume, users) {
            Whereabouts::On(node) => {
                let message = format!(
                    "its volume {name} has its data on {node}, and loses it with that node; \
                     move the data, select other instances, or pass --ignore-blocker local-volume"
                );
                forecast.blockers.push(Blocker::new(Kind::LocalVolume, claim, message));
                lost.insert(volume.claim.as_str());
            }
            Whereabouts::PerhapsOn(node) => {
                let message = format!(
                    "its volume {name} is a path on nodes such as {node}; unless they share that path, data there is lost"
                );
                forecast.warn(Kind::LocalVolume.name(), &claim, message);
            }
            Whereabouts::Elsewhere => {}
        }
    }
    lost
}

/// Whether a volume's data is on a drained Node.
enum Whereabouts<'a> {
    On(&'a NodeName),
    /// The path may be a network file system that every node mounts.
    PerhapsOn(&'a NodeName),
    Elsewhere,
}

fn whereabouts<'a>(places: &Places<'a>, volume: &BoundVolume, users: &[&'a Pod]) -> Whereabouts<'a> {
    // A driver for a node's own disks, such as TopoLVM, names the Nodes that have a copy in the volume's affinity.
    let reaching = || places.snapshot.nodes().filter(|node| volume.nodes.allows(node));
    let is_one_disk = volume.is_node_path && !volume.is_for_many_nodes;
    if let Some(first) = reaching().next().filter(|_| !volume.nodes.is_empty()) {
        let has_all_copies = if volume.nodes.names(first) {
            reaching().all(|node| volume.nodes.names(node))
        } else {
            is_one_disk && reaching().nth(1).is_none()
        };
        if has_all_copies {
            let is_lost = reaching().all(|node| places.is_drained(node));
            return if is_lost { Whereabouts::On(&first.name) } else { Whereabouts::Elsewhere };
        }
    }
    if !volume.is_node_path {
        return Whereabouts::Elsewhere;
    }
    // The volume does not say which node has its data, so that is wherever its pods run, or else have run.
    if users.is_empty() {
        let drained = reaching().find(|node| places.is_drained(node));
        return drained.map_or(Whereabouts::Elsewhere, |node| Whereabouts::PerhapsOn(&node.name));
    }
    let any_is_active = users.iter().any(|pod| pod.is_active());
    // What a DaemonSet keeps there belongs to the node.
    let telling = users.iter().filter(|pod| !pod.stays_with_node() && (pod.is_active() || !any_is_active));
    let mut nodes = telling.filter_map(|pod| pod.node.as_ref());
    let Some(drained) = nodes.clone().find(|name| places.drained.contains_key(name)) else {
        return Whereabouts::Elsewhere;
    };
    if is_one_disk && nodes.all(|name| name == drained) {
        Whereabouts::On(drained)
    } else {
        Whereabouts::PerhapsOn(drained)
    }
}

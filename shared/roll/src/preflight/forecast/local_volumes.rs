//! Finds the persistent volumes whose data is on a node that the roll replaces.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::{NodeName, node::Node, pod::Pod, scheduling::BoundVolume};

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
                    "its volume {name} is a path on {node}; unless the nodes share that path, its data is lost"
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
    // A driver for a node's own disks, such as TopoLVM, names the Node in the volume's affinity.
    let mut reaching = places.snapshot.nodes().filter(|node| volume.nodes.allows(node));
    let only_node: Option<&Node> = match (reaching.next(), reaching.next()) {
        (Some(node), None) if !volume.nodes.is_empty() => Some(node),
        _ => None,
    };
    if let Some(node) = only_node.filter(|node| volume.is_node_path || volume.nodes.names(node)) {
        return if places.is_drained(node) { Whereabouts::On(&node.name) } else { Whereabouts::Elsewhere };
    }
    if !volume.is_node_path {
        return Whereabouts::Elsewhere;
    }
    // The volume does not say which node has its data, so that is wherever its pods have run. What a
    // DaemonSet keeps there belongs to the node.
    let mut nodes = users.iter().filter(|pod| !pod.stays_with_node()).filter_map(|pod| pod.node.as_ref());
    let Some(drained) = nodes.clone().find(|name| places.drained.contains_key(name)) else {
        return Whereabouts::Elsewhere;
    };
    if volume.nodes.is_empty() && !volume.is_for_many_nodes && nodes.all(|name| name == drained) {
        Whereabouts::On(drained)
    } else {
        Whereabouts::PerhapsOn(drained)
    }
}

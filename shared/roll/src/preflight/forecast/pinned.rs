//! Finds the pods that no Node will suit once the old ones are gone, because of a selector or a volume.

use std::collections::BTreeMap;

use kops_model::GroupName;

use super::{
    Forecast,
    places::{NextNode, Places},
    pods::MovingPod,
};

/// Whether a pod has somewhere to run after the roll. The better answer sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Prospect<'a> {
    /// A Node that stays suits it, or nothing speaks against a replacement.
    Good,
    /// Only if this group launches its replacement in the right zone.
    InRightZone(&'a GroupName),
    /// Only if this group grows.
    IfScaledUp(&'a GroupName),
    None,
}

/// Warns of each pod that may have nowhere to run, and takes it out of `moving`.
pub(super) fn remove_and_warn(places: &Places<'_>, moving: &mut Vec<MovingPod<'_>>, forecast: &mut Forecast) {
    let mut known = BTreeMap::new();
    moving.retain(|pod| {
        if pod.needs.nodes.is_empty() && pod.volumes.is_empty() {
            return true;
        }
        let prospect = *known.entry(pod.needs_id()).or_insert_with(|| prospect(places, pod));
        if prospect != Prospect::Good {
            warn(places, pod, prospect, forecast);
        }
        prospect == Prospect::Good
    });
}

fn prospect<'a>(places: &Places<'a>, pod: &MovingPod<'_>) -> Prospect<'a> {
    let of_groups = places.next.iter().map(|next| prospect_in(places, next, pod));
    let best = of_groups.min().unwrap_or(Prospect::None);
    let suits_one_that_stays =
        || places.open.iter().any(|node| pod.may_run_on(node) && !places.is_drained(node));
    if best == Prospect::Good || suits_one_that_stays() { Prospect::Good } else { best }
}

fn prospect_in<'a>(places: &Places<'a>, next: &NextNode<'a>, pod: &MovingPod<'_>) -> Prospect<'a> {
    let (group, zones) = (next.group, &next.zones);
    let good_zones = zones.iter().filter(|zone| next.may_take(pod, Some(zone))).count();
    if good_zones == 0 && !(zones.is_empty() && next.may_take(pod, None)) {
        return Prospect::None;
    }
    // Karpenter launches whatever a pending pod needs.
    if group.spec.is_karpenter() {
        return Prospect::Good;
    }
    if places.plan.group(group.name()).is_none_or(|planned| planned.to_replace() == 0) {
        let can_grow = group.pool.as_ref().is_some_and(|pool| pool.desired < pool.max);
        return if can_grow { Prospect::IfScaledUp(group.name()) } else { Prospect::None };
    }
    // A pool spreads its instances over its zones, so with enough of them one is in a zone that suits.
    if group.desired() > zones.len() - good_zones || good_zones == zones.len() {
        Prospect::Good
    } else {
        Prospect::InRightZone(group.name())
    }
}

fn warn(places: &Places<'_>, pod: &MovingPod<'_>, answer: Prospect<'_>, forecast: &mut Forecast) {
    let outcome = match answer {
        Prospect::InRightZone(group) => format!("{group} may launch its replacement in another zone"),
        Prospect::IfScaledUp(group) => format!("the pod stays Pending until {group} grows"),
        Prospect::Good | Prospect::None => "no replacement is known to, so the pod would stay Pending".into(),
    };
    let without_volumes = MovingPod { volumes: Vec::new(), ..*pod };
    if let Some(volume) = pod.volumes.first()
        && prospect(places, &without_volumes) == Prospect::Good
    {
        let message = format!(
            "pod {} needs a node with {} for this volume; no node that stays suits it, and {outcome}",
            pod.pod, volume.nodes
        );
        forecast.warn("volume-zone", &format_args!("PersistentVolumeClaim {}", volume.claim), message);
    } else if let Some(owner) = &pod.pod.traits.owner {
        let message =
            format!("it needs a node with {}; no node that stays suits it, and {outcome}", pod.needs.nodes);
        forecast.warn("pinned", owner, message);
    }
}

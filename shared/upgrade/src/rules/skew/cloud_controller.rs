//! Whether a cloud controller manager is built for the target Kubernetes minor.

use kops_health::cloud_controller::Scheme;

use crate::{context::Upgrade, hit::Hit, report::Severity};

/// A hit if `cloudControllerManager.image` pins an image for another minor.
pub(super) fn pinned(upgrade: &Upgrade) -> Option<Hit> {
    let pin = upgrade.spec("cloudControllerManager.image");
    let (hit, image) = (pin.hit_if_set()?, pin.text());
    if let Some(scheme) = Scheme::of(&image) {
        return keep_if_mismatched(upgrade, hit, &image, scheme);
    }
    // We do not know the image, so assume that it is a copy of the cloud's own. It may have version numbers
    // of its own, so a mismatch proves nothing.
    let scheme = if upgrade.runs_on("gce") {
        Scheme::Major
    } else if ["aws", "azure", "openstack"].iter().any(|cloud| upgrade.runs_on(cloud)) {
        Scheme::Minor
    } else {
        return None;
    };
    let mismatch = keep_if_mismatched(upgrade, hit, &image, scheme)?;
    Some(mismatch.unknown_because("the image is not one that we know"))
}

/// Hits on the controllers that the user runs in `kube-system`, and that are for another minor.
pub(super) fn self_managed(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for workload in &upgrade.live.workloads {
        if workload.id.namespace != "kube-system" || workload.from_kops || workload.scaled_to_zero {
            continue;
        }
        for image in &workload.images {
            if let Some(scheme) = Scheme::of(image) {
                found.extend(keep_if_mismatched(upgrade, Hit::new(&workload.id, image), image, scheme));
            }
        }
    }
    found
}

/// A hit if no image is pinned, and the one that the target kOps picks is for another minor.
pub(super) fn kops_default(upgrade: &Upgrade) -> Option<Hit> {
    let target = upgrade.target_kubernetes();
    // In these releases, kOps' default image does not always follow the Kubernetes version.
    let (scheme, minor) = match upgrade.target_kops() {
        32 | 33 if upgrade.runs_on("aws") => (Scheme::Minor, target.min(31)),
        35 if upgrade.runs_on("aws") => (Scheme::Minor, target.min(34)),
        36.. if upgrade.runs_on("aws") => (Scheme::Minor, 36),
        32 if upgrade.runs_on("gce") => (Scheme::Major, 33),
        33 | 34 if upgrade.runs_on("gce") => (Scheme::Major, 34),
        35.. if upgrade.runs_on("gce") => (Scheme::Major, 35),
        37.. if upgrade.runs_on("azure") => (Scheme::Minor, 36),
        _ => return None,
    };
    let pin = upgrade.spec("cloudControllerManager.image");
    let hit = pin.hit_if(!pin.is_set() && minor != target)?;
    let remedy = format!("Nothing is required. To match, pin a {} tag", scheme.line(target));
    Some(hit.with_detail(format!("it is for 1.{minor}")).with_remedy(remedy))
}

/// Returns `hit`, with a severity and a remedy, unless `image` is for the target minor. An image that is
/// one minor behind gives only a warning, since the skew policy allows that during an upgrade.
fn keep_if_mismatched(upgrade: &Upgrade, hit: Hit, image: &str, scheme: Scheme) -> Option<Hit> {
    if scheme == Scheme::Own {
        return None;
    }
    let target = upgrade.target_kubernetes();
    let hit =
        hit.with_remedy(format!("Use a {} tag once the control plane runs 1.{target}", scheme.line(target)));
    let Some(minor) = scheme.minor(image) else {
        return Some(hit.unknown_because("its tag names no Kubernetes minor"));
    };
    if minor == target {
        return None;
    }
    let severity = if minor + 1 == target { Severity::Warning } else { Severity::Error };
    Some(hit.with_severity(severity).with_detail(format!("it is for 1.{minor}")))
}

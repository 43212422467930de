//! Versions that a spec pins, of software that kOps ships or installs.
//!
//! The tables come from `validateNetworkingCilium` and `pkg/model/components/etcdmanager/options.go` in kOps,
//! at the last patch of each minor.

use std::ops::RangeInclusive;

use kops_model::version::Version;

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::{NO_RELEASE, Rule, When},
};

/// From each of these kOps minors on, the Cilium minors that it accepts.
const CILIUM_MINORS: &[(u64, RangeInclusive<u64>)] = &[
    (20, 6..=9),
    (21, 6..=10),
    (22, 8..=10),
    (23, 8..=11),
    (25, 11..=11),
    (26, 12..=12),
    (28, 13..=13),
    (29, 15..=15),
    (31, 16..=16),
    (34, 18..=18),
];

/// Up to 1.35, kOps lists the etcd versions that it ships. These are the kOps minors that list each one.
const LISTED_ETCD: &[(RangeInclusive<u64>, &[&str])] = &[
    (20..=26, &["3.1.12", "3.2.18", "3.3.13"]),
    (20..=27, &["3.2.24", "3.3.10", "3.3.17"]),
    (20..=35, &["3.4.3", "3.4.13"]),
    (22..=35, &["3.5.0", "3.5.1", "3.5.3"]),
    (24..=35, &["3.5.4"]),
    (25..=35, &["3.5.6", "3.5.7"]),
    (27..=35, &["3.5.9"]),
    (28..=35, &["3.5.13"]),
    (32..=35, &["3.5.17", "3.5.21"]),
    (34..=35, &["3.5.23", "3.5.24", "3.5.25", "3.5.30", "3.6.5", "3.6.6", "3.6.11"]),
    (35..=35, &["3.5.31", "3.6.12"]),
];

fn refused_cilium(upgrade: &Upgrade) -> Option<Hit> {
    let kops = upgrade.target_kops();
    let (since, minors) = CILIUM_MINORS.iter().rfind(|(since, _)| *since <= kops)?;
    let is_refused = |version: &Version| {
        // kOps 1.25 asks for 1.11.5 or later, but lets any minor through from its fifth patch on.
        let slips_through = kops == 25 && version.patch() >= Some(5);
        !minors.contains(&version.minor()) && !slips_through
    };
    let hit = upgrade.spec("networking.cilium.version").hit_if_version(is_refused)?.with_release(*since);
    let accepted = match (minors.start(), minors.end()) {
        (only, last) if only == last => format!("1.{only}"),
        (first, last) => format!("1.{first} to 1.{last}"),
    };
    Some(hit.with_remedy(format!("Remove the pin. kOps 1.{kops} accepts only Cilium {accepted}")))
}

fn ships_etcd(kops: u64, etcd: &Version) -> bool {
    let (major, minor, patch) = etcd.numbers();
    if etcd.patch().is_none() {
        return false;
    }
    if kops <= 35 {
        let text = format!("{major}.{minor}.{patch}");
        return LISTED_ETCD.iter().any(|(minors, listed)| minors.contains(&kops) && listed.contains(&&*text));
    }
    // From 1.36, kOps ships the newest patch of each minor, and runs it in place of any earlier patch.
    match (major, minor) {
        (3, 5) => patch <= 31,
        (3, 6) => patch <= 12,
        (3, 7) => kops >= 37 && patch == 0,
        _ => false,
    }
}

fn unshipped_etcd(upgrade: &Upgrade, etcd: &Field) -> Option<Hit> {
    let kops = upgrade.target_kops();
    let brings_own_binaries =
        etcd.key("provider").equals("Legacy") || (kops >= 37 && etcd.key("image").is_set());
    if brings_own_binaries {
        return None;
    }
    // The rules etcd-2 and etcd-too-old report these versions.
    let has_own_rule =
        |version: &Version| version.major() == 2 || (kops >= 36 && version.numbers() < (3, 5, 0));
    let hit =
        etcd.key("version").hit_if_version(|version| !has_own_rule(version) && !ships_etcd(kops, version))?;
    Some(hit.with_release(kops))
}

/// Each minor of the cluster autoscaler holds a copy of the scheduler of the same Kubernetes minor.
fn mismatched_autoscaler(upgrade: &Upgrade) -> Option<Hit> {
    let pin = upgrade.spec("clusterAutoscaler.image");
    let hit = pin.hit_if_set()?;
    match Version::of_image(&pin.text()) {
        Some(version) => (version.minor() != upgrade.target_kubernetes()).then_some(hit),
        None => Some(hit.unknown_because("its tag names no Kubernetes minor")),
    }
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps refuses this version of Cilium",
        remedy: "Remove the pin, so that each kOps installs the Cilium that it accepts",
        check: |upgrade| hits(refused_cilium(upgrade)),
        ..Rule::error("cilium-version", 20)
    },
    Rule {
        message: "kOps refuses a version of etcd that it does not ship",
        remedy: "Pin a version that both your kOps and the next one ship. etcd can rise by only one minor at a time, and cannot go back",
        check: |upgrade| {
            let clusters = upgrade.spec("etcdClusters").items();
            hits(clusters.iter().filter_map(|etcd| unshipped_etcd(upgrade, etcd)))
        },
        ..Rule::error("etcd-not-shipped", 20)
    },
    Rule {
        when: When::Always,
        message: "The cluster autoscaler should match Kubernetes' minor, and a pin does not follow an upgrade",
        remedy: "Remove the pin, or move it along with each Kubernetes minor",
        link: Some("https://github.com/kubernetes/autoscaler/tree/master/cluster-autoscaler#releases"),
        only_if: |upgrade| upgrade.spec("clusterAutoscaler.enabled").is_true(),
        check: |upgrade| hits(mismatched_autoscaler(upgrade)),
        ..Rule::warning("autoscaler-pinned", NO_RELEASE)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    fn cilium(version: &str) -> Case {
        case(&format!("networking: {{cilium: {{version: {version}}}}}"))
    }

    fn etcd(version: &str) -> Case {
        case(&format!("etcdClusters: [{{name: main, version: {version}}}]"))
    }

    fn autoscaler(tag: &str) -> Case {
        case(&format!("clusterAutoscaler: {{enabled: true, image: 'example.com/autoscaler:{tag}'}}"))
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let (version, unshipped) = ("cilium-version", "etcd-not-shipped");
        assert_rules_fire_and_miss(
            RULES,
            [
                (version, cilium("v1.16.7").kops(33, 34), cilium("v1.16.7").kops(32, 33)),
                (version, cilium("v1.18.2").kops(32, 33), cilium("v1.18.2").kops(33, 37)),
                (version, cilium("v1.13.4").kops(28, 29), cilium("v1.13.4").kops(27, 28)),
                (version, cilium("v1.10.4").kops(24, 25), cilium("v1.10.5").kops(24, 25)),
                (unshipped, etcd("3.3.10").kops(27, 28), etcd("3.3.10").kops(26, 27)),
                (unshipped, etcd("3.6.5").kops(32, 33), etcd("v3.6.5").kops(33, 34)),
                (unshipped, etcd("3.5.10").kops(34, 35), etcd("3.5.10").kops(35, 36)),
                (unshipped, etcd("3.7.0").kops(35, 36), etcd("3.7.0").kops(36, 37)),
                (unshipped, etcd("3.8.0").kops(36, 37), etcd("3.8.0, image: etcd").kops(36, 37)),
                (unshipped, etcd("'3.5'").kops(35, 36), etcd("3.4.13").kops(35, 36)),
                ("autoscaler-pinned", autoscaler("v1.31.1"), autoscaler("v1.34.0")),
            ],
        );
    }

    #[test]
    fn the_remedy_names_the_cilium_that_kops_accepts() {
        for (kops, accepted) in [(24, "1.8 to 1.11"), (28, "1.13"), (30, "1.15"), (33, "1.16"), (37, "1.18")]
        {
            let found = cilium("v1.7.0").kops(kops - 1, kops).findings("cilium-version");
            assert!(found[0].remedy.ends_with(&format!("Cilium {accepted}")), "{found:?}");
        }
    }

    #[test]
    fn an_autoscaler_tag_that_is_no_version_is_unknown() {
        assert!(autoscaler("latest").findings("autoscaler-pinned")[0].unknown);
    }
}

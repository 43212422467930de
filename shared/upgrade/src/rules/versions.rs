//! Whether the target kOps and Kubernetes go together, and can be reached from the starting versions.

use crate::{
    context::Upgrade,
    hit::{Hit, hits},
    path,
    rule::{NO_RELEASE, Rule, When},
    support,
};

const SKEW_POLICY: Option<&str> = Some("https://kubernetes.io/releases/version-skew-policy/");
const UPGRADING: Option<&str> = Some("https://kops.sigs.k8s.io/operations/updates_and_upgrades/");

/// A hit on the target Kubernetes version.
fn target_hit(upgrade: &Upgrade) -> Hit {
    Hit::new("spec.kubernetesVersion", &upgrade.to.kubernetes)
}

/// A hit on the target Kubernetes version that names the starting version as well.
fn target_hit_with_start(upgrade: &Upgrade) -> Hit {
    target_hit(upgrade).with_detail(format!("the cluster is at {}", upgrade.from.kubernetes))
}

fn kubernetes_too_old(upgrade: &Upgrade) -> Option<Hit> {
    let oldest = support::oldest_after(upgrade.from.kops.minor(), upgrade.target_kops())?;
    if upgrade.target_kubernetes() >= oldest {
        return None;
    }
    let has_path = !path::step_targets(upgrade.from, upgrade.to, &[]).is_empty();
    let how = if has_path { "on the way, as the path shows" } else { "with an older kOps first" };
    let hit = target_hit(upgrade)
        .with_detail(format!("its oldest is 1.{oldest}"))
        .with_remedy(format!("Upgrade Kubernetes to 1.{oldest} {how}"))
        .with_release(
            support::first_kops_without(upgrade.target_kubernetes()).unwrap_or(upgrade.target_kops()),
        );
    Some(hit)
}

fn kubernetes_is_deprecated(upgrade: &Upgrade) -> bool {
    kubernetes_too_old(upgrade).is_none()
        && support::of_kops(upgrade.target_kops())
            .is_some_and(|support| upgrade.target_kubernetes() <= support.last_deprecated)
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::Always,
        message: "This kOps no longer supports this Kubernetes version",
        remedy: "Upgrade Kubernetes with an older kOps first",
        check: |upgrade| hits(kubernetes_too_old(upgrade)),
        ..Rule::error("kubernetes-too-old", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        message: "This kOps deprecates this Kubernetes version, and one of the next two drops it",
        remedy: "Upgrade Kubernetes before the next kOps upgrade",
        only_if: kubernetes_is_deprecated,
        check: |upgrade| vec![target_hit(upgrade)],
        ..Rule::warning("kubernetes-deprecated", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        message: "kOps refuses a Kubernetes minor above its own",
        remedy: "Use a kOps of at least the same minor as Kubernetes",
        link: UPGRADING,
        only_if: |upgrade| upgrade.target_kubernetes() > upgrade.target_kops(),
        check: |upgrade| vec![target_hit(upgrade)],
        ..Rule::error("kubernetes-too-new", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        message: "An API server must not skip a minor, so this cannot be done in one step",
        remedy: "Follow the path, one minor at a time",
        link: SKEW_POLICY,
        only_if: |upgrade| upgrade.target_kubernetes() > upgrade.from.kubernetes.minor() + 1,
        check: |upgrade| vec![target_hit_with_start(upgrade)],
        ..Rule::error("kubernetes-skips-minor", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        message: "Kubernetes cannot be taken back a minor, since etcd may hold objects that the older one cannot read",
        remedy: "Stay on this minor, or restore an etcd backup from before the upgrade",
        link: SKEW_POLICY,
        only_if: |upgrade| upgrade.target_kubernetes() < upgrade.from.kubernetes.minor(),
        check: |upgrade| vec![target_hit_with_start(upgrade)],
        ..Rule::error("kubernetes-downgrade", NO_RELEASE)
    },
    Rule {
        when: When::Always,
        message: "kOps refuses a cluster that a newer kOps has updated",
        remedy: "Use the newer kOps. --allow-kops-downgrade overrides the refusal, and drops fields that the older one does not know",
        link: UPGRADING,
        only_if: |upgrade| upgrade.to.kops.precedes(&upgrade.from.kops),
        check: |upgrade| vec![Hit::new("kops-version.txt", &upgrade.from.kops)],
        ..Rule::error("kops-downgrade", NO_RELEASE)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{Case, assert_rules_fire_and_miss, case};

    /// An upgrade between two pairs of a kOps minor and a Kubernetes minor.
    fn upgrade(from: (u64, u64), to: (u64, u64)) -> Case {
        case("{}").kops(from.0, to.0).kubernetes(from.1, to.1)
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("kubernetes-too-old", upgrade((36, 31), (37, 31)), upgrade((36, 32), (37, 32))),
                ("kubernetes-too-old", upgrade((28, 23), (29, 23)), upgrade((28, 23), (29, 24))),
                ("kubernetes-too-old", upgrade((32, 27), (33, 27)), upgrade((33, 27), (33, 27))),
                ("kubernetes-deprecated", upgrade((33, 27), (33, 27)), upgrade((32, 27), (33, 27))),
                ("kubernetes-deprecated", upgrade((36, 32), (37, 32)), upgrade((36, 33), (37, 33))),
                ("kubernetes-too-new", upgrade((33, 33), (33, 34)), upgrade((33, 33), (34, 34))),
                ("kubernetes-skips-minor", upgrade((34, 32), (34, 34)), upgrade((34, 33), (34, 34))),
                ("kubernetes-downgrade", upgrade((34, 33), (34, 32)), upgrade((34, 33), (34, 33))),
                ("kops-downgrade", upgrade((35, 33), (34, 33)), upgrade((34, 33), (34, 33))),
            ],
        );
    }
}

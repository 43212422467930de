//! Whether the two versions go together, and can be reached from here.

use super::{Hit, Rule, Upgrade, When, hits};
use crate::upgrade::support::{oldest_and_deprecated, removed_in};

const SKEW_POLICY: Option<&str> = Some("https://kubernetes.io/releases/version-skew-policy/");
const UPGRADING: Option<&str> = Some("https://kops.sigs.k8s.io/operations/updates_and_upgrades/");

fn kubernetes(upgrade: &Upgrade) -> Hit {
    Hit::new("spec.kubernetesVersion", &upgrade.to.kubernetes)
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::Always,
        message: "This kOps no longer supports this Kubernetes version",
        remedy: "Upgrade Kubernetes with an older kOps first",
        check: |upgrade| {
            hits(
                oldest_and_deprecated(upgrade.target_kops())
                    .filter(|(oldest, _)| upgrade.target_kubernetes() < *oldest)
                    .map(|(oldest, _)| {
                        let remedy = format!(
                            "Upgrade Kubernetes to 1.{oldest} first; --kubernetes 1.{oldest} shows the path"
                        );
                        let release =
                            removed_in(upgrade.target_kubernetes()).unwrap_or(upgrade.target_kops());
                        kubernetes(upgrade)
                            .with_detail(format!("its oldest is 1.{oldest}"))
                            .with_remedy(remedy)
                            .with_release(release)
                    }),
            )
        },
        ..Rule::error("kubernetes-too-old", 0)
    },
    Rule {
        when: When::Always,
        message: "This kOps deprecates this Kubernetes version, and one of the next two drops it",
        remedy: "Upgrade Kubernetes before the next kOps upgrade",
        check: |upgrade| {
            let deprecated = oldest_and_deprecated(upgrade.target_kops())
                .is_some_and(|(oldest, last)| (oldest..=last).contains(&upgrade.target_kubernetes()));
            hits(deprecated.then(|| kubernetes(upgrade)))
        },
        ..Rule::warning("kubernetes-deprecated", 0)
    },
    Rule {
        when: When::Always,
        message: "kOps refuses a Kubernetes minor above its own",
        remedy: "Use a kOps of at least the same minor as Kubernetes",
        link: UPGRADING,
        check: |upgrade| {
            hits((upgrade.target_kubernetes() > upgrade.target_kops()).then(|| kubernetes(upgrade)))
        },
        ..Rule::error("kubernetes-too-new", 0)
    },
    Rule {
        when: When::Always,
        message: "An API server must not skip a minor, so this cannot be done in one step",
        remedy: "Follow the path, one minor at a time",
        link: SKEW_POLICY,
        check: |upgrade| {
            let skips = upgrade.target_kubernetes() > upgrade.from.kubernetes.minor() + 1;
            hits(skips.then(|| {
                kubernetes(upgrade).with_detail(format!("the cluster is at {}", upgrade.from.kubernetes))
            }))
        },
        ..Rule::error("kubernetes-skips-minor", 0)
    },
    Rule {
        when: When::Always,
        message: "Kubernetes cannot be taken back a minor, since etcd may hold objects that the older one cannot read",
        remedy: "Stay on this minor, or restore an etcd backup from before the upgrade",
        link: SKEW_POLICY,
        check: |upgrade| {
            let back = upgrade.target_kubernetes() < upgrade.from.kubernetes.minor();
            hits(back.then(|| {
                kubernetes(upgrade).with_detail(format!("the cluster is at {}", upgrade.from.kubernetes))
            }))
        },
        ..Rule::error("kubernetes-downgrade", 0)
    },
    Rule {
        when: When::Always,
        message: "kOps refuses a cluster that a newer kOps has updated",
        remedy: "Use the newer kOps. --allow-kops-downgrade overrides the refusal, and drops fields that the older one does not know",
        link: UPGRADING,
        check: |upgrade| {
            let back = upgrade.to.kops.precedes(&upgrade.from.kops);
            hits(back.then(|| Hit::new("kops-version.txt", &upgrade.from.kops)))
        },
        ..Rule::error("kops-downgrade", 0)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{Case, assert_rules_fire_and_miss, case};

    fn going(from: (u64, u64), to: (u64, u64)) -> Case {
        case("{}").kops(from.0, to.0).kubernetes(from.1, to.1)
    }

    #[test]
    fn each_rule_fires_and_just_misses() {
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("kubernetes-too-old", going((36, 31), (37, 31)), going((36, 32), (37, 32))),
                ("kubernetes-too-old", going((28, 23), (29, 23)), going((28, 23), (29, 24))),
                ("kubernetes-deprecated", going((36, 32), (37, 32)), going((36, 33), (37, 33))),
                ("kubernetes-too-new", going((33, 33), (33, 34)), going((33, 33), (34, 34))),
                ("kubernetes-skips-minor", going((34, 32), (34, 34)), going((34, 33), (34, 34))),
                ("kubernetes-downgrade", going((34, 33), (34, 32)), going((34, 33), (34, 33))),
                ("kops-downgrade", going((35, 33), (34, 33)), going((34, 33), (34, 33))),
            ],
        );
    }
}

//! Feature gates that a Kubernetes component refuses, and so does not start with.

use std::{collections::BTreeMap, sync::LazyLock};

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    report::Severity,
    rule::{NO_RELEASE, Rule, When},
};

/// The table says nothing of what changed before this Kubernetes minor.
const OLDEST_IN_TABLE: u64 = 18;

const GATES_PAGE: Option<&str> =
    Some("https://kubernetes.io/docs/reference/command-line-tools-reference/feature-gates/");
const REMOVED_GATES_PAGE: Option<&str> =
    Some("https://kubernetes.io/docs/reference/command-line-tools-reference/feature-gates-removed/");

/// The life of one gate, in Kubernetes minors.
struct Gate {
    added: u64,
    /// From when it takes only one value, and which.
    locked: Option<(u64, bool)>,
    removed: Option<u64>,
}

static GATES: LazyLock<BTreeMap<&str, Gate>> = LazyLock::new(|| table_rows().filter_map(parse_row).collect());

fn table_rows() -> impl Iterator<Item = &'static str> {
    include_str!("feature_gates.txt").lines().filter(|line| !line.starts_with('#'))
}

fn parse_row(row: &str) -> Option<(&str, Gate)> {
    let [name, added, locked, value, removed] = row.split(' ').collect::<Vec<_>>()[..] else { return None };
    let locked = locked.parse().ok().zip(value.parse().ok());
    Some((name, Gate { added: added.parse().ok()?, locked, removed: removed.parse().ok() }))
}

/// The gates that the spec sets for the components whose version is Kubernetes' own.
fn gates_in_spec<'a>(upgrade: &Upgrade<'a>) -> Vec<(&'a str, Field<'a>)> {
    let components = ["kubeAPIServer", "kubeControllerManager", "kubeScheduler"].map(|key| upgrade.spec(key));
    let proxy = Some(upgrade.spec("kubeProxy")).filter(|proxy| !proxy.key("enabled").is_false());
    let lists = components.into_iter().chain(proxy).map(|component| component.key("featureGates"));
    lists.chain(upgrade.in_kubelet_configs("featureGates")).flat_map(|list| list.entries()).collect()
}

/// Hits on the gates for which `judge` gives one. The cloud controller manager has a version of its own, which
/// kOps may choose, so a hit there is only a warning.
fn judge_gates(upgrade: &Upgrade, judge: impl Fn(&Gate, &Field) -> Option<Hit>) -> Vec<Hit> {
    let judge = |(name, field): &(&str, Field)| judge(GATES.get(name)?, field);
    let of_cloud_controller = upgrade.spec("cloudControllerManager.featureGates").entries();
    let warnings =
        of_cloud_controller.iter().filter_map(judge).map(|hit| hit.with_severity(Severity::Warning));
    hits(gates_in_spec(upgrade).iter().filter_map(judge).chain(warnings))
}

fn removed_gates(upgrade: &Upgrade) -> Vec<Hit> {
    judge_gates(upgrade, |gate, field| {
        let minor = gate.removed.filter(|minor| *minor <= upgrade.target_kubernetes())?;
        let when = if minor == OLDEST_IN_TABLE { "by" } else { "in" };
        Some(
            field
                .hit()
                .with_detail(format!("it was removed {when} Kubernetes 1.{minor}"))
                .with_release(minor),
        )
    })
}

fn locked_gates(upgrade: &Upgrade) -> Vec<Hit> {
    let target = upgrade.target_kubernetes();
    judge_gates(upgrade, |gate, field| {
        let (minor, value) = gate.locked?;
        let is_locked = minor <= target && gate.removed.is_none_or(|removed| target < removed);
        // The components read the value as Go does.
        let hit = field.hit_if(is_locked && kops_cli::flags::boolean(field.text().trim()) == Ok(!value))?;
        Some(hit.with_detail(format!("from Kubernetes 1.{minor} it is always {value}")).with_release(minor))
    })
}

fn future_gates(upgrade: &Upgrade) -> Vec<Hit> {
    judge_gates(upgrade, |gate, field| {
        let hit = field.hit_if(upgrade.target_kubernetes() < gate.added)?;
        Some(hit.with_detail(format!("it comes with Kubernetes 1.{}", gate.added)).with_release(gate.added))
    })
}

fn unknown_gates(upgrade: &Upgrade) -> Vec<Hit> {
    let gates = gates_in_spec(upgrade);
    let unknown = gates.iter().filter(|(name, _)| !GATES.contains_key(name));
    hits(unknown.map(|(name, field)| match kops_model::closest(name, GATES.keys().copied()) {
        Some(near) => field.hit().with_remedy(format!("Check its spelling. The nearest name is {near}")),
        None => field.hit(),
    }))
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "A component does not start with a feature gate that it no longer knows",
        remedy: "Remove the gate",
        link: REMOVED_GATES_PAGE,
        check: removed_gates,
        ..Rule::error("feature-gate-removed", OLDEST_IN_TABLE)
    },
    Rule {
        message: "A component does not start with the other value of a locked feature gate",
        remedy: "Remove the gate, once your workloads can do with its new value",
        link: GATES_PAGE,
        check: locked_gates,
        ..Rule::error("feature-gate-locked", OLDEST_IN_TABLE)
    },
    Rule {
        message: "A component does not start with a feature gate that it does not know yet",
        remedy: "Remove the gate until the cluster runs that version",
        link: GATES_PAGE,
        check: future_gates,
        ..Rule::error("feature-gate-too-new", OLDEST_IN_TABLE)
    },
    Rule {
        when: When::Always,
        message: "This is no feature gate that we know, and a component does not start with one that it does not know",
        remedy: "Look for it in the component's --help",
        link: GATES_PAGE,
        check: unknown_gates,
        ..Rule::warning("feature-gate-unknown", NO_RELEASE)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let set = |component: &str, gate: &str, minor| {
            case(&format!("{component}: {{featureGates: {{{gate}}}}}")).kops(36, 37).kubernetes(minor, minor)
        };
        let (policy, no_policy) = ("ValidatingAdmissionPolicy: 'true'", "ValidatingAdmissionPolicy: 'F'");
        let in_group =
            |minor| set("kubelet", "", minor).group(&format!("kubelet: {{featureGates: {{{policy}}}}}"));
        let no_proxy =
            case(&format!("kubeProxy: {{enabled: false, featureGates: {{{policy}}}}}")).kops(31, 32);
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("feature-gate-removed", set("kubeAPIServer", policy, 32), set("kubeAPIServer", policy, 31)),
                ("feature-gate-removed", in_group(32), in_group(31)),
                ("feature-gate-removed", set("kubeProxy", policy, 32), no_proxy),
                (
                    "feature-gate-locked",
                    set("kubeScheduler", "APIListChunking: 'F'", 29),
                    set("kubeScheduler", "APIListChunking: 'F'", 28),
                ),
                (
                    "feature-gate-locked",
                    set("masterKubelet", "APIListChunking: false", 32),
                    set("masterKubelet", "APIListChunking: 'true'", 32),
                ),
                (
                    "feature-gate-too-new",
                    set("kubeControllerManager", no_policy, 25),
                    set("kubeControllerManager", no_policy, 26),
                ),
                (
                    "feature-gate-unknown",
                    set("kubelet", "NodeSwop: 'true'", 34),
                    set("kubelet", "NodeSwap: 'true'", 34),
                ),
            ],
        );
    }

    #[test]
    fn every_row_of_the_table_is_read_and_its_minors_are_in_order() {
        assert_eq!(super::GATES.len(), super::table_rows().count());
        for (name, gate) in super::GATES.iter() {
            let minors = [Some(gate.added), gate.locked.map(|(minor, _)| minor), gate.removed];
            assert!(minors.iter().flatten().is_sorted(), "{name}");
        }
    }

    #[test]
    fn a_gate_of_the_cloud_controller_is_only_a_warning() {
        let case = case("cloudControllerManager: {featureGates: {APIListChunking: 'true', Own: 'true'}}")
            .kops(32, 33);
        assert_eq!(case.findings("feature-gate-removed")[0].severity, super::Severity::Warning);
        assert_eq!(case.findings("feature-gate-unknown"), []);
    }
}

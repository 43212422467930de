//! The upgrade path: the steps from the starting versions to the target, and the commands of each step.

use kops_cli::terminal::one_line;
use kops_model::version::Version;

use super::{
    context::Upgrade,
    report::Versions,
    support::{self, FIRST_KOPS_WITH_PRUNE, FIRST_KOPS_WITH_RECONCILE},
};

/// The versions after each step.
///
/// Kubernetes rises by one minor a step. Until Kubernetes is at its target, kOps rises only as far as that
/// minor requires, because a newer kOps may have dropped it. Then kOps goes to its own target, with a step
/// at each minor in `kops_stops` that is still ahead.
///
/// If the target kOps has dropped the target Kubernetes, the path goes on to the oldest one that it supports.
///
/// There is no path for a downgrade, to a Kubernetes that is newer than the target kOps, or from a
/// Kubernetes so old that the starting kOps does not support the next one either.
pub(crate) fn step_targets(from: &Versions, to: &Versions, kops_stops: &[u64]) -> Vec<Versions> {
    let (mut kops, mut kubernetes) = (from.kops.minor(), from.kubernetes.minor());
    let (target_kops, target_kubernetes) = (to.kops.minor(), to.kubernetes.minor());
    if target_kops < kops || target_kubernetes < kubernetes || target_kubernetes > target_kops {
        return Vec::new();
    }
    let oldest_for = |kops| support::of_kops(kops).map_or(0, |support| support.oldest);
    if kubernetes + 1 < oldest_for(kops) {
        return Vec::new();
    }
    let target_kubernetes = target_kubernetes.max(support::oldest_after(kops, target_kops).unwrap_or(0));
    let mut steps = Vec::new();
    loop {
        kubernetes = target_kubernetes.min(kubernetes + 1);
        if kubernetes == target_kubernetes {
            let stops_ahead = kops_stops.iter().copied().filter(|stop| kops < *stop && *stop < target_kops);
            kops = stops_ahead.min().unwrap_or(target_kops);
        }
        kops = kops.max(kubernetes);
        steps.push(Versions {
            kops: version_at(kops, &from.kops, &to.kops),
            kubernetes: version_at(kubernetes, &from.kubernetes, &to.kubernetes),
        });
        if (kops, kubernetes) == (target_kops, target_kubernetes) {
            return steps;
        }
    }
}

/// The version to show for `minor`. The target and the start keep their patch; minors between have none.
fn version_at(minor: u64, from: &Version, to: &Version) -> Version {
    [to, from].into_iter().find(|end| end.minor() == minor).cloned().unwrap_or(Version::one(minor))
}

/// A cluster's name as one argument that a shell does not expand, and that a command does not take for a flag.
fn shell_argument(cluster: &str) -> String {
    let quoted = kops_model::shell::quote(&one_line(cluster));
    if cluster.starts_with('-') { format!("--name={quoted}") } else { quoted }
}

/// The commands of one step: the edit, and `reconcile`. Where our roll does not work, they are kOps' own.
pub(crate) fn commands(step: &Upgrade) -> Vec<String> {
    let (cluster, kubernetes) = (shell_argument(step.documents.name()), &step.to.kubernetes);
    let mut commands = Vec::new();
    if step.from.kubernetes.precedes(kubernetes) {
        let patch = if kubernetes.patch().is_some() { "" } else { ".PATCH" };
        commands
            .push(format!("kops edit cluster {cluster}   # set spec.kubernetesVersion: {kubernetes}{patch}"));
    }
    if step.can_use_our_roll() {
        commands.push(format!("kubectl kops-rolling-update reconcile {cluster} --yes"));
    } else if step.target_kops() >= FIRST_KOPS_WITH_RECONCILE {
        commands.push(format!("kops reconcile cluster {cluster} --yes"));
    } else {
        commands.push(format!("kops update cluster {cluster} --yes"));
        commands.push(format!("kops rolling-update cluster {cluster} --yes"));
        if step.target_kops() >= FIRST_KOPS_WITH_PRUNE {
            commands.push(format!("kops update cluster {cluster} --prune --yes"));
        }
    }
    commands
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{check::Purpose, input::Documents};

    fn versions((kops, kubernetes): (u64, u64)) -> Versions {
        Versions { kops: Version::one(kops), kubernetes: Version::one(kubernetes) }
    }

    fn path(from: (u64, u64), to: (u64, u64), stops: &[u64]) -> Vec<(u64, u64)> {
        let points = step_targets(&versions(from), &versions(to), stops);
        points.iter().map(|point| (point.kops.minor(), point.kubernetes.minor())).collect()
    }

    #[test]
    fn every_path_is_supported_at_each_step_and_skips_no_minor() {
        let supported = |kops| support::of_kops(kops).unwrap().oldest..=kops;
        let pairs: Vec<_> =
            (20..=support::NEWEST_KOPS).flat_map(|kops| supported(kops).map(move |k| (kops, k))).collect();
        for &from in &pairs {
            for &to in pairs.iter().filter(|to| to.0 >= from.0 && to.1 >= from.1) {
                let steps = path(from, to, &[23, 36]);
                assert_eq!(steps.last(), Some(&to));
                for (before, after) in [from].iter().chain(&steps).zip(&steps) {
                    assert!(after.1 - before.1 <= 1 && before.0 <= after.0, "{steps:?}");
                    assert!(supported(after.0).contains(&after.1), "{steps:?}");
                }
            }
        }
    }

    #[test]
    fn a_kubernetes_that_the_target_kops_has_dropped_is_upgraded_on_the_way() {
        assert_eq!(path((29, 29), (37, 29), &[]), [(30, 30), (31, 31), (37, 32)]);
        assert_eq!(path((32, 27), (33, 27), &[]), [(33, 28)]);
        assert_eq!(path((33, 27), (33, 27), &[]), [(33, 27)]);
        assert_eq!(path((33, 26), (34, 29), &[]), []);
    }

    #[test]
    fn a_cluster_s_name_stays_one_literal_argument() {
        for name in ["a.io", "a; reboot", "$(id) `id`", "it's #1 *"] {
            assert_eq!(shlex::split(&shell_argument(name)).unwrap(), [name]);
        }
        assert_eq!(shell_argument("$(id)"), "'$(id)'");
        assert_eq!(shell_argument("--yes"), "--name=--yes");
        assert_eq!(shell_argument("a\nb"), "'a b'");
    }

    #[test]
    fn kops_halts_where_a_remedy_needs_an_older_release() {
        assert_eq!(path((33, 32), (37, 34), &[]), [(33, 33), (37, 34)]);
        assert_eq!(path((33, 32), (37, 34), &[36]), [(33, 33), (36, 34), (37, 34)]);
        assert_eq!(path((36, 33), (36, 32), &[]), []);
    }

    #[test]
    fn a_step_is_the_edit_and_reconcile_and_elsewhere_kops_own_commands() {
        let commands = |cloud: &str, from, to| {
            let cluster = serde_json::json!({"metadata": {"name": "a.io"}, "spec": {"cloudProvider": cloud}});
            let documents = &Documents { cluster, groups: Vec::new() };
            let (from, to, live) = (&versions(from), &versions(to), &Default::default());
            commands(&Upgrade { documents, live, from, to, purpose: Purpose::Advice })
        };
        let edit = "kops edit cluster a.io   # set spec.kubernetesVersion: 1.32.PATCH";
        let ours = "kubectl kops-rolling-update reconcile a.io --yes";
        assert_eq!(commands("aws", (32, 31), (32, 32)), [edit, ours]);
        assert_eq!(commands("aws", (27, 27), (28, 27)), [ours]);
        assert_eq!(commands("azure", (32, 31), (32, 32)), [edit, "kops reconcile cluster a.io --yes"]);
        assert_eq!(
            commands("azure", (27, 27), (28, 27)),
            ["kops update cluster a.io --yes", "kops rolling-update cluster a.io --yes"]
        );
    }
}

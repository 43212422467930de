//! Settings of the Kubernetes components and of etcd.

use kops_model::duration::show;

use crate::{
    check::Purpose,
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    report::Severity,
    rule::{Rule, When},
};

/// Hits on the etcd clusters that pin no version. kOps picks theirs to suit the Kubernetes version. With a
/// fresh backup that is only something to know.
fn unpinned_etcd(upgrade: &Upgrade) -> Vec<Hit> {
    let judge = |etcd: &Field| {
        let hit = etcd.key("version").hit_if_unset()?;
        Some(match upgrade.live.backups.get(&etcd.key("name").text()) {
            None => hit,
            Some(Ok(age)) => {
                Hit::new(etcd.key("version").name, format!("unset; backed up {} ago", show(*age)))
                    .with_severity(Severity::Info)
                    .with_remedy("Nothing is required, since the backups are fresh")
            }
            Some(Err(why)) => hit
                .with_detail(why)
                .with_remedy("Mend the backups first; `kubectl kops-etcd-manager status` shows them"),
        })
    };
    hits(upgrade.spec("etcdClusters").items().iter().filter_map(judge))
}

/// Hits on the file assets that a control-plane pod's settings refer to, but that the pod will not mount.
/// The pods used to mount all of /srv/kubernetes.
fn unmounted_file_assets(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for asset in upgrade.in_cluster_and_groups("fileAssets").iter().flat_map(Field::items) {
        let field = asset.key("path");
        let path = if field.is_set() {
            field.text()
        } else {
            format!("/srv/kubernetes/assets/{}", asset.key("name").text())
        };
        for (settings, pod) in
            [("kubeAPIServer", "kube-apiserver"), ("kubeControllerManager", "kube-controller-manager")]
        {
            let mounted = format!("/srv/kubernetes/{pod}/");
            let is_unmounted = path.starts_with("/srv/kubernetes/") && !path.starts_with(&mounted);
            if is_unmounted && upgrade.spec(settings).strings().contains(&path.as_str()) {
                let remedy = format!("Set the path to a file in {mounted}, and point spec.{settings} at it");
                found.push(field.hit().with_remedy(remedy));
            }
        }
    }
    found
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "etcd 2 has to be migrated to etcd 3, which takes the API down",
        remedy: "Back up etcd, plan for downtime and follow https://kops.sigs.k8s.io/etcd3-migration/",
        check: |upgrade| {
            let is_etcd_2 = |pin: &Field| pin.text().trim_start_matches('v').starts_with("2.");
            hits(upgrade.in_etcd_clusters("version").iter().filter_map(|pin| pin.hit_if(is_etcd_2(pin))))
        },
        ..Rule::error("etcd-2", 12)
    },
    Rule {
        message: "kOps needs pod priorities, which Kubernetes 1.9 has off by default",
        remedy: "Set spec.kubelet.featureGates.PodPriority: \"true\"",
        only_if: |upgrade| upgrade.target_kubernetes() == 9,
        check: |upgrade| {
            let gate = upgrade.spec("kubelet.featureGates.PodPriority");
            hits(gate.hit_if(!gate.is_true()))
        },
        ..Rule::error("pod-priority-gate", 15)
    },
    Rule {
        message: "From Kubernetes 1.18, etcd has to be run by etcd-manager",
        remedy: "Set the provider to Manager while on Kubernetes 1.17",
        only_if: |upgrade| upgrade.target_kubernetes() >= 18,
        check: |upgrade| {
            let providers = upgrade.in_etcd_clusters("provider");
            hits(providers.iter().filter_map(|provider| provider.hit_if_equals("Legacy")))
        },
        ..Rule::error("etcd-legacy-provider", 18)
    },
    Rule {
        message: "Control-plane pods now see only their own folder of /srv/kubernetes",
        remedy: "Move the file to /srv/kubernetes/kube-apiserver/ or /srv/kubernetes/kube-controller-manager/",
        check: unmounted_file_assets,
        ..Rule::warning("file-asset-path", 22)
    },
    Rule {
        message: "Kubernetes 1.24 removed this kubelet flag",
        remedy: "Remove the field",
        only_if: |upgrade| upgrade.target_kubernetes() >= 24,
        check: |upgrade| {
            let flags = ["networkPluginName", "networkPluginMTU", "nonMasqueradeCIDR"];
            let fields = flags.iter().flat_map(|flag| upgrade.in_kubelet_configs(flag));
            hits(fields.filter_map(|field| field.hit_if_set()))
        },
        ..Rule::error("kubelet-network-flags", 24)
    },
    Rule {
        message: "Kubernetes 1.24 removed the API server's insecure port flag",
        remedy: "Remove spec.kubeAPIServer.insecurePort",
        only_if: |upgrade| upgrade.target_kubernetes() >= 24,
        check: |upgrade| hits(upgrade.spec("kubeAPIServer.insecurePort").hit_if_set()),
        ..Rule::error("insecure-port", 24)
    },
    Rule {
        message: "Kubernetes 1.25 removed the PodSecurityPolicy admission plugin",
        remedy: "Move to Pod Security Admission, and take the plugin off the list",
        only_if: |upgrade| upgrade.target_kubernetes() >= 25,
        check: |upgrade| {
            let plugins = super::removals::admission_plugins_in(upgrade);
            hits(plugins.iter().filter_map(|plugin| plugin.hit_if_equals("PodSecurityPolicy")))
        },
        ..Rule::error("pod-security-policy", 25)
    },
    Rule {
        message: "etcd backups are now kept for 90 days",
        remedy: "To keep them longer, set manager.backupRetentionDays of each etcd cluster",
        check: |upgrade| {
            let retentions = upgrade.in_etcd_clusters("manager.backupRetentionDays");
            hits(retentions.iter().filter_map(Field::hit_if_unset))
        },
        ..Rule::info("etcd-backup-retention", 27)
    },
    Rule {
        when: When::From,
        message: "From Kubernetes 1.31, a plain update can start new kubelets that are ahead of the API server and cannot join",
        remedy: "Upgrade with `reconcile`, as the path shows. It updates and rolls the control plane before the rest",
        only_if: |upgrade| {
            upgrade.purpose == Purpose::Advice
                && upgrade.target_kubernetes() >= 31
                && upgrade.first_runs_kubernetes(upgrade.target_kubernetes())
        },
        // The hit names no version, so that the hits of all steps of the path merge into one finding.
        check: |_| vec![Hit::new("spec.kubernetesVersion", "a new minor")],
        ..Rule::warning("control-plane-first", 31)
    },
    Rule {
        when: When::From,
        message: "With Kubernetes 1.34 etcd moves to 3.6, and its members restart",
        remedy: "Check that there is a fresh backup, with `kubectl kops-etcd-manager status`",
        only_if: |upgrade| upgrade.first_runs_kubernetes(34),
        check: unpinned_etcd,
        ..Rule::warning("etcd-3-6", 34)
    },
    Rule {
        message: "kOps refuses the kubelet's sandbox image setting",
        remedy: "Remove it, and set spec.containerd.sandboxImage instead",
        check: |upgrade| {
            let mut found = hits(
                upgrade.in_cluster_kubelets("podInfraContainerImage").iter().filter_map(Field::hit_if_set),
            );
            for spec in upgrade.group_specs() {
                let hit = spec.at("kubelet.podInfraContainerImage").hit_if_set();
                found.extend(hit.map(|hit| {
                    hit.with_severity(Severity::Warning).with_detail("in a group it is only ignored")
                }));
            }
            found
        },
        ..Rule::error("pod-infra-image", 35)
    },
    Rule {
        fix_with_kops: Some(35),
        message: "etcd below 3.5 is no longer supported",
        remedy: "With an older kOps, raise the version one minor at a time to 3.5, then remove the pin",
        check: |upgrade| {
            let pins = upgrade.in_etcd_clusters("version");
            hits(pins.iter().filter_map(|pin| pin.hit_if_version(|version| version.numbers() < (3, 5, 0))))
        },
        ..Rule::error("etcd-too-old", 36)
    },
    Rule {
        when: When::From,
        message: "With Kubernetes 1.37 etcd moves to 3.7, and its members restart",
        remedy: "Check that there is a fresh backup, with `kubectl kops-etcd-manager status`",
        only_if: |upgrade| upgrade.first_runs_kubernetes(37),
        check: unpinned_etcd,
        ..Rule::warning("etcd-3-7", 37)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{assert_rules_fire_and_miss, case},
        *,
    };

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let etcd = |fields: &str| case(&format!("etcdClusters: [{{name: main, {fields}}}]"));
        let api = |fields: &str| case(&format!("kubeAPIServer: {{{fields}}}"));
        let audit = |path: &str| api(&format!("auditPolicyFile: /srv/kubernetes/{path}"));
        let asset =
            |path: &str| audit(path).group(&format!("fileAssets: [{{path: /srv/kubernetes/{path}}}]"));
        let pathless = "fileAssets: [{name: a}]";
        let (gate, mtu) = (
            case("kubelet: {featureGates: {PodPriority: 'true'}}"),
            case("masterKubelet: {networkPluginMTU: 9001}"),
        );
        let psp = || api("appendAdmissionPlugins: [PodSecurityPolicy]");
        assert_rules_fire_and_miss(
            RULES,
            [
                ("etcd-2", etcd("version: 2.2.1"), etcd("version: 3.2.24")),
                ("pod-priority-gate", case("{}").kubernetes(9, 9), gate.kubernetes(9, 9)),
                (
                    "etcd-legacy-provider",
                    etcd("provider: Legacy"),
                    etcd("provider: Legacy").kubernetes(17, 17),
                ),
                ("file-asset-path", asset("audit.yaml"), asset("kube-apiserver/audit.yaml")),
                ("file-asset-path", audit("assets/a").group(pathless), audit("assets/b").group(pathless)),
                ("kubelet-network-flags", mtu.clone(), mtu.kubernetes(23, 23)),
                ("kubelet-network-flags", case("kubelet: {networkPluginName: cni}"), case("kubelet: {}")),
                (
                    "kubelet-network-flags",
                    case("kubelet: {nonMasqueradeCIDR: a}"),
                    case("nonMasqueradeCIDR: a"),
                ),
                ("insecure-port", api("insecurePort: 0"), api("insecurePort: 0").kubernetes(23, 23)),
                ("pod-security-policy", psp(), psp().kubernetes(24, 24)),
                (
                    "pod-security-policy",
                    api("enableAdmissionPlugins: [PodSecurityPolicy]"),
                    api("enableAdmissionPlugins: [Priority], appendAdmissionPlugins: [PodSecurityPolicy]"),
                ),
                ("pod-security-policy", api("disableAdmissionPlugins: [PodSecurityPolicy]"), api("")),
                ("etcd-backup-retention", etcd(""), etcd("manager: {backupRetentionDays: 30}")),
                (
                    "control-plane-first",
                    case("{}").kops(33, 33).kubernetes(31, 32),
                    case("{}").kubernetes(29, 30),
                ),
                ("control-plane-first", case("{}"), case("{}").kops(32, 33).kubernetes(32, 32)),
                ("etcd-3-6", etcd(""), etcd("version: 3.5.21")),
                ("etcd-3-6", etcd("").kubernetes(34, 34), etcd("").kops(34, 35)),
                ("etcd-3-7", etcd(""), etcd("").kubernetes(35, 36)),
                (
                    "pod-infra-image",
                    case("{}").group("kubelet: {podInfraContainerImage: pause}"),
                    case("containerd: {sandboxImage: pause}"),
                ),
                ("etcd-too-old", etcd("version: 3.4.13"), etcd("version: 3.5.0")),
            ],
        );
    }

    #[test]
    fn a_new_etcd_is_only_a_note_once_fresh_backups_have_been_seen() {
        let found = |backups: Option<Result<std::time::Duration, String>>| {
            let mut case = case("etcdClusters: [{name: main}]");
            case.live.backups.extend(backups.map(|backups| ("main".to_owned(), backups)));
            case.findings("etcd-3-6").remove(0)
        };
        let (unread, stale) = (found(None), found(Some(Err("there is no complete backup".into()))));
        let fresh = found(Some(Ok(std::time::Duration::from_mins(5))));
        assert_eq!(
            [&unread, &stale, &fresh].map(|it| it.severity.to_string()),
            ["warning", "warning", "info"]
        );
        assert!(stale.message.ends_with("no complete backup") && fresh.value.contains("5m"));
    }
}

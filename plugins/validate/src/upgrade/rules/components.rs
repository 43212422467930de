//! Settings of the Kubernetes components and of etcd.

use super::{Hit, Rule, Upgrade, When, hits};
use crate::upgrade::field::Field;

/// A field of each etcd cluster.
fn etcd<'a>(upgrade: &Upgrade<'a>, path: &str) -> impl Iterator<Item = Field<'a>> {
    upgrade.spec("etcdClusters").items().into_iter().map(move |cluster| cluster.at(path))
}

/// The etcd clusters whose version follows Kubernetes to this minor.
fn etcd_follows(upgrade: &Upgrade, kubernetes: u64) -> Vec<Hit> {
    hits(
        etcd(upgrade, "version")
            .filter_map(|version| version.hit_if_unset())
            .filter(|_| upgrade.first_runs_kubernetes(kubernetes)),
    )
}

/// The file assets that a control-plane pod is told to read from the part of /srv/kubernetes that it loses.
fn unmounted_assets(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for asset in upgrade.in_cluster_and_groups("fileAssets").iter().flat_map(Field::items) {
        let field = asset.key("path");
        let path = if field.is_set() {
            field.text()
        } else {
            format!("/srv/kubernetes/assets/{}", asset.key("name").text())
        };
        for (block, pod) in
            [("kubeAPIServer", "kube-apiserver"), ("kubeControllerManager", "kube-controller-manager")]
        {
            let mounted = format!("/srv/kubernetes/{pod}/");
            let lost = path.starts_with("/srv/kubernetes/") && !path.starts_with(&mounted);
            if lost && upgrade.spec(block).strings().contains(&path.as_str()) {
                found.push(field.hit().with_remedy(format!(
                    "Set the path to a file in {mounted}, and point spec.{block} at it"
                )));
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
            hits(
                etcd(upgrade, "version")
                    .filter_map(|field| field.hit_if(field.text().trim_start_matches('v').starts_with("2."))),
            )
        },
        ..Rule::error("etcd-2", 12)
    },
    Rule {
        message: "kOps needs pod priorities, which Kubernetes 1.9 has off by default",
        remedy: "Set spec.kubelet.featureGates.PodPriority: \"true\"",
        check: |upgrade| {
            let gate = upgrade.spec("kubelet.featureGates.PodPriority");
            hits(gate.hit_if(upgrade.target_kubernetes() == 9 && !gate.is_true()))
        },
        ..Rule::error("pod-priority-gate", 15)
    },
    Rule {
        message: "From Kubernetes 1.18, etcd has to be run by etcd-manager",
        remedy: "Set the provider to Manager while on Kubernetes 1.17",
        check: |upgrade| {
            hits(etcd(upgrade, "provider").filter_map(|field| {
                field.hit_if(field.equals("Legacy") && upgrade.target_kubernetes() >= 18)
            }))
        },
        ..Rule::error("etcd-legacy-provider", 18)
    },
    Rule {
        message: "Control-plane pods now see only their own folder of /srv/kubernetes",
        remedy: "Move the file to /srv/kubernetes/kube-apiserver/ or /srv/kubernetes/kube-controller-manager/",
        check: unmounted_assets,
        ..Rule::warning("file-asset-path", 22)
    },
    Rule {
        message: "Kubernetes 1.24 removed this kubelet flag",
        remedy: "Remove the field",
        check: |upgrade| {
            let flags = ["networkPluginName", "networkPluginMTU", "nonMasqueradeCIDR"];
            let fields = flags.iter().flat_map(|flag| upgrade.in_kubelet_configs(flag));
            hits(fields.filter_map(|field| field.hit_if_set()).filter(|_| upgrade.target_kubernetes() >= 24))
        },
        ..Rule::error("kubelet-network-flags", 24)
    },
    Rule {
        message: "Kubernetes 1.24 removed the API server's insecure port flag",
        remedy: "Remove spec.kubeAPIServer.insecurePort",
        check: |upgrade| {
            hits(
                upgrade
                    .spec("kubeAPIServer.insecurePort")
                    .hit_if_set()
                    .filter(|_| upgrade.target_kubernetes() >= 24),
            )
        },
        ..Rule::error("insecure-port", 24)
    },
    Rule {
        message: "Kubernetes 1.25 removed the PodSecurityPolicy admission plugin",
        remedy: "Move to Pod Security Admission, and take the plugin off the list",
        check: |upgrade| {
            let lists = ["enableAdmissionPlugins", "appendAdmissionPlugins", "admissionControl"];
            let plugins = lists.iter().flat_map(|list| upgrade.spec("kubeAPIServer").key(list).items());
            hits(plugins.filter_map(|plugin| {
                plugin.hit_if(plugin.equals("PodSecurityPolicy") && upgrade.target_kubernetes() >= 25)
            }))
        },
        ..Rule::error("pod-security-policy", 25)
    },
    Rule {
        message: "etcd backups are now kept for 90 days",
        remedy: "To keep them longer, set manager.backupRetentionDays of each etcd cluster",
        check: |upgrade| {
            hits(etcd(upgrade, "manager.backupRetentionDays").filter_map(|days| days.hit_if_unset()))
        },
        ..Rule::info("etcd-backup-retention", 27)
    },
    Rule {
        when: When::From,
        message: "From Kubernetes 1.31, a plain update can start new kubelets that are ahead of the API server and cannot join",
        remedy: "Update and roll the control plane before the rest, as the path shows, or run `kops reconcile cluster --yes`",
        check: |upgrade| {
            let rises = upgrade.target_kubernetes() >= 31
                && upgrade.first_runs_kubernetes(upgrade.target_kubernetes());
            // The same hit at each step of the path makes one finding.
            hits(rises.then(|| Hit::new("spec.kubernetesVersion", "a new minor")))
        },
        ..Rule::warning("control-plane-first", 31)
    },
    Rule {
        when: When::From,
        message: "With Kubernetes 1.34 etcd moves to 3.6, and its members restart",
        remedy: "Check that there is a fresh backup, with `etcd-manager-ctl list-backups`",
        check: |upgrade| etcd_follows(upgrade, 34),
        ..Rule::warning("etcd-3-6", 34)
    },
    Rule {
        message: "kOps refuses the kubelet's sandbox image setting",
        remedy: "Remove it, and set spec.containerd.sandboxImage instead",
        check: |upgrade| {
            hits(upgrade.in_kubelet_configs("podInfraContainerImage").iter().filter_map(Field::hit_if_set))
        },
        ..Rule::error("pod-infra-image", 35)
    },
    Rule {
        fix_with_kops: Some(35),
        message: "etcd below 3.5 is no longer supported",
        remedy: "With an older kOps, raise the version one minor at a time to 3.5, then remove the pin",
        check: |upgrade| {
            hits(
                etcd(upgrade, "version")
                    .filter_map(|field| field.hit_if_version(|version| version.numbers() < (3, 5, 0))),
            )
        },
        ..Rule::error("etcd-too-old", 36)
    },
    Rule {
        when: When::From,
        message: "With Kubernetes 1.37 etcd moves to 3.7, and its members restart",
        remedy: "Check that there is a fresh backup, with `etcd-manager-ctl list-backups`",
        check: |upgrade| etcd_follows(upgrade, 37),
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
    fn each_rule_fires_and_just_misses() {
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
                    api("disableAdmissionPlugins: [PodSecurityPolicy]"),
                ),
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
}

//! Objects in the cluster, in the cloud and in the state store that a release breaks or leaves behind.

use std::collections::BTreeSet;

use kops_model::version::{Version, split_image};
use serde_json::Value;

use super::ranges::overlap;
use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    live::{LiveWorkload, Need},
    rule::{Rule, When},
};

const MASTER: &str = "node-role.kubernetes.io/master";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const ROLE: &str = "kubernetes.io/role";
const ALPHA_TAINTS: &str = "scheduler.alpha.kubernetes.io/taints";

/// The user's workloads. kOps' own add-ons are left out, since the upgrade replaces them.
fn user_workloads<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = &'a LiveWorkload> {
    upgrade.live.workloads.iter().filter(|workload| !workload.from_kops)
}

/// The hit of a rule that matters too much to be skipped when its live data is missing.
fn not_read(what: &str) -> Vec<Hit> {
    vec![Hit::new(what, "not read").unknown_because("the cluster was not read")]
}

fn missing_dns_config_map(upgrade: &Upgrade) -> Vec<Hit> {
    let name = "ConfigMap kube-system/kube-dns";
    if !upgrade.live.was_read(Need::DnsConfigMap) {
        return not_read(name);
    }
    hits(upgrade.live.objects(Need::DnsConfigMap).is_empty().then(|| Hit::new(name, "absent")))
}

/// Hits on the workloads that no Node will match once kOps stops setting the labels in `dropped`.
fn workloads_selecting(upgrade: &Upgrade, dropped: &[&str]) -> Vec<Hit> {
    let node_labels = upgrade.in_cluster_and_groups("nodeLabels");
    let is_set_by_user =
        |label: &str| node_labels.iter().flat_map(Field::entries).any(|(key, _)| key == label);
    let lost: Vec<_> = dropped.iter().copied().filter(|label| !is_set_by_user(label)).collect();
    let lost_label_in =
        |required: &[String]| lost.iter().find(|label| required.iter().any(|key| key == *label));

    let mut found = Vec::new();
    for workload in user_workloads(upgrade) {
        let alternatives = &workload.required_node_labels;
        if alternatives.iter().all(|required| lost_label_in(required).is_some())
            && let Some(label) = alternatives.first().and_then(|required| lost_label_in(required))
        {
            found.push(Hit::new(&workload.id, format!("selects {label}")));
        }
    }
    found
}

fn workloads_tolerating_only_master(upgrade: &Upgrade) -> Vec<Hit> {
    let affected = user_workloads(upgrade).filter(|workload| {
        let tolerates = |key: &str| workload.tolerated_taints.iter().any(|tolerated| tolerated == key);
        let tolerates_everything = tolerates("");
        tolerates(MASTER) && !tolerates(CONTROL_PLANE) && !tolerates_everything
    });
    hits(affected.map(|workload| Hit::new(&workload.id, format!("tolerates {MASTER}"))))
}

/// Hits on the tolerations, taints and role selectors that are written as before Kubernetes 1.6.
fn alpha_scheduling(upgrade: &Upgrade) -> Vec<Hit> {
    if !upgrade.live.was_read(Need::Workloads) {
        return not_read("taints, tolerations and selectors");
    }
    let mut found = Vec::new();
    for workload in user_workloads(upgrade).filter(|workload| workload.has_alpha_tolerations) {
        found.push(Hit::new(&workload.id, "tolerations in an annotation"));
    }
    for node in &upgrade.live.nodes {
        // kOps converts the control plane's taint by itself.
        let is_master = node.labels.get(ROLE).is_some_and(|role| role == "master");
        if node.annotations.contains_key(ALPHA_TAINTS) && !is_master {
            found.push(Hit::new(format!("Node/{}", node.name), ALPHA_TAINTS));
        }
    }
    found.extend(workloads_selecting(upgrade, &[ROLE]));
    found
}

fn calico_pools_overlapping_services(upgrade: &Upgrade) -> Vec<Hit> {
    let services =
        upgrade.spec("serviceClusterIPRange").or(upgrade.completed_spec("serviceClusterIPRange")).text();
    let pools =
        upgrade.live.objects(Need::CalicoPools).iter().filter(|pool| pool["spec"]["disabled"] != true);
    hits(pools.filter_map(|pool| {
        let (name, cidr) = (pool["metadata"]["name"].as_str()?, pool["spec"]["cidr"].as_str()?);
        overlap(cidr.parse().ok()?, services.parse().ok()?)
            .then(|| Hit::new(format!("IPPool/{name}"), cidr).with_detail(format!("that is {services}")))
    }))
}

/// Whether this upgrade is the one after which new Nodes are named by instance id, and not by IP address.
fn changes_node_names(upgrade: &Upgrade) -> bool {
    // The external cloud controller brings the new names. It is the default from Kubernetes 1.24.
    let first_minor = if upgrade.spec("cloudControllerManager").is_set() { 23 } else { 24 };
    upgrade.runs_on("aws")
        && upgrade.crosses_kubernetes(first_minor)
        && !upgrade.spec("cloudConfig.useIPBasedNodeNames").is_true()
}

fn groups_with_ip_node_names(upgrade: &Upgrade) -> Vec<Hit> {
    let nodes = upgrade.live.nodes.iter().filter(|node| node.name.as_str().starts_with("ip-"));
    let groups: BTreeSet<_> = nodes.map(|node| node.group()).collect();
    hits(groups.into_iter().map(|group| Hit::new(format!("InstanceGroup/{group}"), "Nodes named ip-*")))
}

/// Whether the cluster's `packages`, or those of any worker group, include an NFS client.
fn installs_nfs_client(upgrade: &Upgrade) -> bool {
    let lists_client =
        |spec: &Field| spec.key("packages").items().iter().any(|package| package.text().starts_with("nfs-"));
    lists_client(&upgrade.cluster().key("spec"))
        || upgrade.group_specs_with_role("Node").iter().any(lists_client)
}

/// One hit for all the PersistentVolumes and workloads that use NFS.
fn nfs_users(upgrade: &Upgrade) -> Option<Hit> {
    let volume_names = upgrade.live.objects(Need::NfsVolumes).iter().filter_map(Value::as_str);
    let workloads = user_workloads(upgrade).filter(|workload| workload.mounts_nfs);
    let mut users = volume_names
        .map(|name| format!("PersistentVolume {name}"))
        .chain(workloads.map(|workload| workload.id.to_string()));
    let first = users.next()?;
    Some(Hit::new("NFS volumes", format!("{first} and {} more", users.count())))
}

/// Hits on the network load balancers that have no security group. If the cloud was not read, the hits are
/// on the settings that create one, since no kOps before 1.29 gave an NLB a security group.
fn nlbs_without_security_group(upgrade: &Upgrade) -> Vec<Hit> {
    if upgrade.live.was_read(Need::LoadBalancers) {
        let names = upgrade.live.outdated_balancers.iter();
        return hits(names.map(|name| Hit::new(format!("NLB {name}"), "no security group")));
    }
    if !upgrade.runs_on("aws") {
        return Vec::new();
    }
    let api = upgrade.spec("api.loadBalancer.class").hit_if_equals("Network");
    hits(api.into_iter().chain(upgrade.spec("topology.bastion").hit_if_set()))
}

/// A hit if a kubelet's `cloudProvider` names an in-tree provider.
fn in_tree_provider(provider: &Field) -> Option<Hit> {
    provider.hit_if(provider.is_set() && !provider.equals("external"))
}

/// Whether kOps last applied Kubernetes 1.32 or later. A cluster that starts from an older one is moved to
/// the external cloud controller by kOps itself, in an earlier step of the path.
fn last_applied_1_32_or_later(upgrade: &Upgrade) -> bool {
    let applied = upgrade.completed_spec("kubernetesVersion").text().parse::<Version>();
    applied.is_ok_and(|version| version.minor() >= 32)
}

fn old_karpenter(upgrade: &Upgrade) -> Vec<Hit> {
    // A mirror may flatten the slashes in an image's name to dashes.
    let is_karpenter =
        |image: &&String| split_image(image).0.replace('/', "-").ends_with("karpenter-controller");
    let mut found = Vec::new();
    for workload in &upgrade.live.workloads {
        for image in workload.images.iter().filter(is_karpenter) {
            let hit = Hit::new(&workload.id, image);
            match Version::of_image(image) {
                Some(version) if version.numbers() < (1, 8, 1) => found.push(hit),
                Some(_) => {}
                None => found.push(hit.unknown_because("its tag is not a version")),
            }
        }
    }
    found
}

/// Hits on the add-on records that hold a real version, which shows that a kOps before 1.22 wrote them.
/// Later releases record no version, or the placeholder 9.99.0.
fn old_add_on_records(upgrade: &Upgrade) -> Vec<Hit> {
    let namespace = upgrade.live.objects(Need::SystemNamespace).iter();
    let annotations = namespace.filter_map(|object| object["metadata"]["annotations"].as_object()).flatten();
    hits(annotations.filter(|(key, _)| key.starts_with("addons.k8s.io/")).filter_map(|(key, json)| {
        let record: Value = serde_json::from_str(json.as_str()?).ok()?;
        let version = record["version"].as_str().filter(|version| *version != "9.99.0")?;
        Some(Hit::new(format!("Namespace/kube-system {key}"), version))
    }))
}

/// Whether CoreDNS has kOps' old disruption budget. If the budget was not read, it is assumed to.
fn has_old_coredns_budget(upgrade: &Upgrade) -> bool {
    if upgrade.spec("kubeDNS.provider").equals("KubeDNS") {
        return false;
    }
    !upgrade.live.was_read(Need::DnsBudget)
        || upgrade
            .live
            .objects(Need::DnsBudget)
            .iter()
            .any(|budget| budget["spec"]["maxUnavailable"] == "50%")
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::CrossingKubernetes(6),
        message: "kube-dns does not start in Kubernetes 1.6 without its ConfigMap",
        remedy: "Run `kubectl create configmap -n kube-system kube-dns` first",
        check: missing_dns_config_map,
        ..Rule::error("kube-dns-configmap", 6)
    },
    Rule {
        when: When::CrossingKubernetes(6),
        message: "Taints and tolerations move from annotations to fields, and roles get new labels",
        remedy: "Use the taints and tolerations fields, and select on `node-role.kubernetes.io/<role>`",
        check: alpha_scheduling,
        ..Rule::warning("alpha-scheduling", 6)
    },
    Rule {
        when: When::From,
        needs: &[Need::CalicoPools],
        message: "A Calico pool overlaps the service range",
        remedy: "Add a pool outside the service range, disable this one, and roll the cluster",
        check: calico_pools_overlapping_services,
        ..Rule::warning("calico-pool-overlap", 7)
    },
    Rule {
        needs: &[Need::Workloads],
        message: "Calico now turns off the source and destination check itself, and the old controller stays behind",
        remedy: "Delete the Deployment, and set networking.calico.awsSrcDstCheck",
        only_if: |upgrade| upgrade.spec("networking.calico").is_set(),
        check: |upgrade| {
            let old = upgrade.live.workloads.iter().filter(|workload| workload.id.name == "k8s-ec2-srcdst");
            hits(old.map(|workload| Hit::new(&workload.id, "present")))
        },
        ..Rule::warning("calico-srcdst", 20)
    },
    Rule {
        needs: &[Need::EbsCsiBinding],
        message: "The EBS CSI driver's binding is renamed, and the old one stays behind",
        remedy: "Run `kubectl delete clusterrolebinding ebs-csi-node-binding`",
        only_if: |upgrade| !upgrade.live.objects(Need::EbsCsiBinding).is_empty(),
        check: |_| vec![Hit::new("ClusterRoleBinding ebs-csi-node-binding", "present")],
        ..Rule::warning("ebs-csi-binding", 21)
    },
    Rule {
        when: When::From,
        needs: &[Need::Nodes],
        message: "With the external cloud controller, new Nodes are named after their instance id",
        remedy: "Change whatever relies on Node names. From 1.37, cloudConfig.useIPBasedNodeNames keeps the old form",
        only_if: changes_node_names,
        check: groups_with_ip_node_names,
        ..Rule::warning("node-names", 23)
    },
    Rule {
        when: When::CrossingKubernetes(24),
        needs: &[Need::Workloads],
        message: "Nodes lose a role label that this workload cannot be placed without",
        remedy: "Select on node-role.kubernetes.io/control-plane or node-role.kubernetes.io/node",
        check: |upgrade| workloads_selecting(upgrade, &[MASTER, ROLE]),
        ..Rule::error("role-selector", 24)
    },
    Rule {
        when: When::CrossingKubernetes(24),
        needs: &[Need::Workloads],
        message: "The control plane's taint is renamed, and this workload tolerates only the old one",
        remedy: "Tolerate node-role.kubernetes.io/control-plane as well",
        check: workloads_tolerating_only_master,
        ..Rule::warning("master-toleration", 24)
    },
    Rule {
        needs: &[Need::NfsVolumes, Need::Workloads],
        message: "kOps no longer installs an NFS client",
        remedy: "Add nfs-common or nfs-utils to the packages of the groups that mount them, unless the image has it",
        only_if: |upgrade| !installs_nfs_client(upgrade),
        check: |upgrade| hits(nfs_users(upgrade)),
        ..Rule::warning("nfs-client", 24)
    },
    Rule {
        needs: &[Need::SnapshotApi],
        message: "The cluster has the snapshot API, and Cinder now takes snapshots only with kOps' snapshot controller",
        remedy: "Set snapshotController.enabled: true",
        only_if: |upgrade| {
            upgrade.runs_on("openstack") && !upgrade.live.objects(Need::SnapshotApi).is_empty()
        },
        check: |upgrade| {
            let enabled = upgrade.spec("snapshotController.enabled");
            hits(enabled.hit_if(!enabled.is_true()))
        },
        ..Rule::warning("cinder-snapshots", 25)
    },
    Rule {
        message: "An NLB cannot be given a security group, so kOps makes a second one with a new address",
        remedy: "Update, roll, move whatever points at the old NLB, then run `kops update cluster --prune --yes`",
        check: nlbs_without_security_group,
        ..Rule::warning("nlb-security-group", 29)
    },
    Rule {
        when: When::From,
        needs: &[Need::LoadBalancers],
        message: "An NLB from before kOps 1.29 is still there, and the next prune deletes it",
        remedy: "Check that nothing points at it before `kops update cluster --prune --yes`",
        only_if: |upgrade| upgrade.live.last_kops.as_ref().is_some_and(|kops| kops.minor() >= 29),
        check: nlbs_without_security_group,
        ..Rule::warning("nlb-leftover", 29)
    },
    Rule {
        message: "Kubernetes has no in-tree cloud providers any more",
        remedy: "Remove the setting, so that kOps uses the external cloud controller manager",
        only_if: |upgrade| upgrade.target_kubernetes() >= 33,
        check: |upgrade| {
            hits(upgrade.in_kubelet_configs("cloudProvider").iter().filter_map(in_tree_provider))
        },
        ..Rule::error("in-tree-provider", 33)
    },
    Rule {
        when: When::CrossingKubernetes(33),
        needs: &[Need::CompletedSpec],
        message: "The kubelets still use an in-tree cloud provider, which Kubernetes no longer has",
        remedy: "Move to the external cloud controller manager, and roll the cluster, first",
        only_if: last_applied_1_32_or_later,
        check: |upgrade| hits(in_tree_provider(&upgrade.completed_spec("kubelet.cloudProvider"))),
        ..Rule::error("in-tree-provider-applied", 33)
    },
    Rule {
        needs: &[Need::Workloads],
        message: "kOps cannot upgrade a Karpenter before 1.8.1 in place",
        remedy: "Uninstall Karpenter before the update",
        only_if: |upgrade| upgrade.spec("karpenter.enabled").is_true(),
        check: old_karpenter,
        ..Rule::error("karpenter-reinstall", 34)
    },
    Rule {
        needs: &[Need::SystemNamespace],
        message: "This add-on was last applied by a kOps before 1.22",
        remedy: "Apply it again with a kOps from 1.22 to 1.35. If the add-on is gone, remove the annotation",
        check: old_add_on_records,
        ..Rule::warning("addon-record", 36)
    },
    Rule {
        message: "CoreDNS' budget becomes maxUnavailable: 33%, and lets unready pods be evicted",
        remedy: "Expect slower drains where several nodes roll at once",
        only_if: has_old_coredns_budget,
        check: |_| vec![Hit::new("PodDisruptionBudget kube-system/kube-dns", "maxUnavailable: 50%")],
        ..Rule::info("coredns-budget", 37)
    },
];

#[cfg(test)]
mod tests;

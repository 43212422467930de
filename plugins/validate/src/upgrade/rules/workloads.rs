//! Objects in the cluster, in the cloud and in the store that a release trips over.

use std::collections::BTreeSet;

use kops_model::version::{Version, split_image};
use serde_json::Value;

use super::{Hit, Need, Rule, Upgrade, When, hits, networking::overlap};
use crate::upgrade::{field::Field, finding::Versions, live::LiveWorkload};

const MASTER: &str = "node-role.kubernetes.io/master";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const ROLE: &str = "kubernetes.io/role";
const ALPHA_TAINTS: &str = "scheduler.alpha.kubernetes.io/taints";
const UNREAD: &str = "the cluster was not read";

/// The workloads that the upgrade does not replace.
fn own<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = &'a LiveWorkload> {
    upgrade.live.workloads.iter().filter(|template| !template.from_kops)
}

/// Hits on the workloads that cannot be placed without one of the labels in `gone`.
fn selecting(upgrade: &Upgrade, gone: &[&str]) -> Vec<Hit> {
    let kept = |label: &str| {
        upgrade
            .in_cluster_and_groups("nodeLabels")
            .iter()
            .any(|labels| labels.entries().iter().any(|(key, _)| *key == label))
    };
    let gone: Vec<_> = gone.iter().filter(|label| !kept(label)).collect();
    let hit = |template: &LiveWorkload| {
        let lost = template
            .placements
            .iter()
            .map(|labels| gone.iter().find(|gone| labels.iter().any(|it| it == **gone)));
        Some(Hit::new(&template.workload, format!("selects {}", lost.collect::<Option<Vec<_>>>()?.first()?)))
    };
    own(upgrade).filter_map(hit).collect()
}

fn alpha_scheduling(upgrade: &Upgrade) -> Vec<Hit> {
    if !upgrade.live.was_read(Need::Workloads) {
        return vec![Hit::new("taints, tolerations and selectors", "not read").unknown_because(UNREAD)];
    }
    let annotated = own(upgrade)
        .filter(|it| it.has_alpha_tolerations)
        .map(|it| Hit::new(&it.workload, "tolerations in an annotation"));
    // kOps itself moves the control plane's taint.
    let nodes = upgrade.live.nodes.iter().filter(|node| {
        node.annotations.contains_key(ALPHA_TAINTS)
            && node.labels.get(ROLE).is_none_or(|role| role != "master")
    });
    hits(
        annotated
            .chain(nodes.map(|node| Hit::new(format!("Node/{}", node.name), ALPHA_TAINTS)))
            .chain(selecting(upgrade, &[ROLE])),
    )
}

fn calico_pools(upgrade: &Upgrade) -> Vec<Hit> {
    let applied = Field::new("", Some(upgrade.live.completed_spec())).key("serviceClusterIPRange");
    let services =
        Some(upgrade.spec("serviceClusterIPRange")).filter(Field::is_set).unwrap_or(applied).text();
    let pools =
        upgrade.live.objects(Need::CalicoPools).iter().filter(|pool| pool["spec"]["disabled"] != true);
    hits(pools.filter_map(|pool| {
        let (name, cidr) = (pool["metadata"]["name"].as_str()?, pool["spec"]["cidr"].as_str()?);
        overlap(cidr.parse().ok()?, services.parse().ok()?)
            .then(|| Hit::new(format!("IPPool/{name}"), cidr).with_detail(format!("that is {services}")))
    }))
}

fn renamed_nodes(upgrade: &Upgrade) -> Vec<Hit> {
    let external = upgrade.spec("cloudControllerManager").is_set();
    let by_id = |it: &Versions| it.kubernetes.minor() >= if external { 23 } else { 24 };
    if !upgrade.runs_on("aws")
        || by_id(upgrade.from)
        || !by_id(upgrade.to)
        || upgrade.spec("cloudConfig.useIPBasedNodeNames").is_true()
    {
        return Vec::new();
    }
    let named = upgrade.live.nodes.iter().filter(|node| node.name.as_str().starts_with("ip-"));
    let groups: BTreeSet<_> = named.map(|node| node.group()).collect();
    hits(groups.into_iter().map(|group| Hit::new(format!("InstanceGroup/{group}"), "Nodes named ip-*")))
}

fn nfs_without_client(upgrade: &Upgrade) -> Option<Hit> {
    let has_client =
        |spec: Field| spec.key("packages").items().iter().any(|it| it.text().starts_with("nfs-"));
    let cluster = upgrade.cluster().key("spec");
    let workers = || upgrade.group_specs().into_iter().filter(|group| group.key("role").equals("Node"));
    let volumes = upgrade
        .live
        .objects(Need::NfsVolumes)
        .iter()
        .filter_map(Value::as_str)
        .map(|name| format!("PersistentVolume {name}"));
    let mut users = volumes.chain(own(upgrade).filter(|it| it.mounts_nfs).map(|it| it.workload.to_string()));
    let first = users.next().filter(|_| !has_client(cluster) && !workers().any(has_client))?;
    Some(Hit::new("NFS volumes", format!("{first} and {} more", users.count())))
}

/// Without the cloud's word, the specs tell: no kOps before 1.29 gave an NLB a security group.
fn bare_balancers(upgrade: &Upgrade) -> Vec<Hit> {
    if upgrade.live.was_read(Need::LoadBalancers) {
        return hits(
            upgrade
                .live
                .nlbs_without_security_group
                .iter()
                .map(|name| Hit::new(format!("NLB {name}"), "no security group")),
        );
    }
    let (class, bastion) = (upgrade.spec("api.loadBalancer.class"), upgrade.spec("topology.bastion"));
    let found = class.hit_if(class.equals("Network")).into_iter().chain(bastion.hit_if_set());
    hits(found.filter(|_| upgrade.runs_on("aws")))
}

fn in_tree(provider: &Field) -> Option<Hit> {
    provider.hit_if(provider.is_set() && !provider.equals("external"))
}

fn old_karpenter(upgrade: &Upgrade) -> Vec<Hit> {
    let images =
        upgrade.live.workloads.iter().flat_map(|it| it.images.iter().map(|image| (&it.workload, image)));
    let controllers =
        images.filter(|(_, image)| split_image(image).0.replace('/', "-").ends_with("karpenter-controller"));
    hits(controllers.filter(|_| upgrade.spec("karpenter.enabled").is_true()).filter_map(
        |(workload, image)| {
            let hit = Hit::new(workload, image);
            match Version::of_image(image) {
                Some(version) => (version.numbers() < (1, 8, 1)).then_some(hit),
                None => Some(hit.unknown_because("its tag is not a version")),
            }
        },
    ))
}

/// From 1.22 kOps records an add-on with no version, or with 9.99.0 in place of one.
fn old_add_ons(upgrade: &Upgrade) -> Vec<Hit> {
    let notes = upgrade
        .live
        .objects(Need::SystemNamespace)
        .iter()
        .filter_map(|it| it["metadata"]["annotations"].as_object());
    hits(notes.flatten().filter(|(key, _)| key.starts_with("addons.k8s.io/")).filter_map(|(key, note)| {
        let record: Value = serde_json::from_str(note.as_str()?).ok()?;
        let version = record["version"].as_str().filter(|version| *version != "9.99.0")?;
        Some(Hit::new(format!("Namespace/kube-system {key}"), version))
    }))
}

fn dns_budget(upgrade: &Upgrade) -> Option<Hit> {
    let applies = !upgrade.live.was_read(Need::DnsBudget)
        || upgrade.live.objects(Need::DnsBudget).iter().any(|it| it["spec"]["maxUnavailable"] == "50%");
    (applies && !upgrade.spec("kubeDNS.provider").equals("KubeDNS"))
        .then(|| Hit::new("PodDisruptionBudget kube-system/kube-dns", "maxUnavailable: 50%"))
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::CrossingKubernetes(6),
        message: "kube-dns does not start in Kubernetes 1.6 without its ConfigMap",
        remedy: "Run `kubectl create configmap -n kube-system kube-dns` first",
        check: |upgrade| {
            let hit = |state| Hit::new("ConfigMap kube-system/kube-dns", state);
            match upgrade.live.was_read(Need::DnsConfigMap) {
                true => hits(upgrade.live.objects(Need::DnsConfigMap).is_empty().then(|| hit("absent"))),
                false => vec![hit("not read").unknown_because(UNREAD)],
            }
        },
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
        check: calico_pools,
        ..Rule::warning("calico-pool-overlap", 7)
    },
    Rule {
        needs: &[Need::Workloads],
        message: "Calico now turns off the source and destination check itself, and the old controller stays behind",
        remedy: "Delete the Deployment, and set networking.calico.awsSrcDstCheck",
        check: |upgrade| {
            let old = upgrade.live.workloads.iter().filter(|it| {
                it.workload.name == "k8s-ec2-srcdst" && upgrade.spec("networking.calico").is_set()
            });
            hits(old.map(|it| Hit::new(&it.workload, "present")))
        },
        ..Rule::warning("calico-srcdst", 20)
    },
    Rule {
        needs: &[Need::EbsCsiBinding],
        message: "The EBS CSI driver's binding is renamed, and the old one stays behind",
        remedy: "Run `kubectl delete clusterrolebinding ebs-csi-node-binding`",
        check: |upgrade| {
            hits(
                upgrade
                    .live
                    .objects(Need::EbsCsiBinding)
                    .iter()
                    .map(|_| Hit::new("ClusterRoleBinding ebs-csi-node-binding", "present")),
            )
        },
        ..Rule::warning("ebs-csi-binding", 21)
    },
    Rule {
        when: When::From,
        needs: &[Need::Nodes],
        message: "With the external cloud controller, new Nodes are named after their instance id",
        remedy: "Change whatever relies on Node names. From 1.37, cloudConfig.useIPBasedNodeNames keeps the old form",
        check: renamed_nodes,
        ..Rule::warning("node-names", 23)
    },
    Rule {
        when: When::CrossingKubernetes(24),
        needs: &[Need::Workloads],
        message: "Nodes lose a role label that this workload cannot be placed without",
        remedy: "Select on node-role.kubernetes.io/control-plane or node-role.kubernetes.io/node",
        check: |upgrade| selecting(upgrade, &[MASTER, ROLE]),
        ..Rule::error("role-selector", 24)
    },
    Rule {
        when: When::CrossingKubernetes(24),
        needs: &[Need::Workloads],
        message: "The control plane's taint is renamed, and this workload tolerates only the old one",
        remedy: "Tolerate node-role.kubernetes.io/control-plane as well",
        check: |upgrade| {
            let tolerates =
                |it: &LiveWorkload, key: &str| it.tolerates.iter().any(|tolerated| tolerated == key);
            let old = own(upgrade)
                .filter(|it| tolerates(it, MASTER) && !tolerates(it, CONTROL_PLANE) && !tolerates(it, ""));
            hits(old.map(|it| Hit::new(&it.workload, format!("tolerates {MASTER}"))))
        },
        ..Rule::warning("master-toleration", 24)
    },
    Rule {
        needs: &[Need::NfsVolumes, Need::Workloads],
        message: "kOps no longer installs an NFS client",
        remedy: "Add nfs-common or nfs-utils to the packages of the groups that mount them, unless the image has it",
        check: |upgrade| hits(nfs_without_client(upgrade)),
        ..Rule::warning("nfs-client", 24)
    },
    Rule {
        needs: &[Need::SnapshotApi],
        message: "The cluster has the snapshot API, and Cinder now takes snapshots only with kOps' snapshot controller",
        remedy: "Set snapshotController.enabled: true",
        check: |upgrade| {
            let enabled = upgrade.spec("snapshotController.enabled");
            hits(enabled.hit_if(
                upgrade.runs_on("openstack")
                    && !enabled.is_true()
                    && !upgrade.live.objects(Need::SnapshotApi).is_empty(),
            ))
        },
        ..Rule::warning("cinder-snapshots", 25)
    },
    Rule {
        message: "An NLB cannot be given a security group, so kOps makes a second one with a new address",
        remedy: "Update, roll, move whatever points at the old NLB, then run `kops update cluster --prune --yes`",
        check: bare_balancers,
        ..Rule::warning("nlb-security-group", 29)
    },
    Rule {
        when: When::From,
        needs: &[Need::LoadBalancers],
        message: "An NLB from before kOps 1.29 is still there, and the next prune deletes it",
        remedy: "Check that nothing points at it before `kops update cluster --prune --yes`",
        check: |upgrade| {
            hits(
                bare_balancers(upgrade)
                    .into_iter()
                    .filter(|_| upgrade.live.last_kops().is_some_and(|it| it.minor() >= 29)),
            )
        },
        ..Rule::warning("nlb-leftover", 29)
    },
    Rule {
        message: "Kubernetes has no in-tree cloud providers any more",
        remedy: "Remove the setting, so that kOps uses the external cloud controller manager",
        check: |upgrade| {
            hits(
                upgrade
                    .in_kubelet_configs("cloudProvider")
                    .iter()
                    .filter_map(in_tree)
                    .filter(|_| upgrade.target_kubernetes() >= 33),
            )
        },
        ..Rule::error("in-tree-provider", 33)
    },
    Rule {
        when: When::CrossingKubernetes(33),
        needs: &[Need::CompletedSpec],
        message: "The kubelets still use an in-tree cloud provider, which Kubernetes no longer has",
        remedy: "Move to the external cloud controller manager, and roll the cluster, first",
        check: |upgrade| {
            // Further back, kOps makes the move by itself on the way.
            let applied = Field::new("cluster-completed.spec ", Some(upgrade.live.completed_spec()));
            let is_last_step =
                applied.key("kubernetesVersion").text().parse::<Version>().is_ok_and(|it| it.minor() >= 32);
            hits(in_tree(&applied.at("kubelet.cloudProvider")).filter(|_| is_last_step))
        },
        ..Rule::error("in-tree-provider-applied", 33)
    },
    Rule {
        needs: &[Need::Workloads],
        message: "kOps cannot upgrade a Karpenter before 1.8.1 in place",
        remedy: "Uninstall Karpenter before the update",
        check: old_karpenter,
        ..Rule::error("karpenter-reinstall", 34)
    },
    Rule {
        needs: &[Need::SystemNamespace],
        message: "This add-on was last applied by a kOps before 1.22",
        remedy: "Apply it again with a kOps from 1.22 to 1.35. If the add-on is gone, remove the annotation",
        check: old_add_ons,
        ..Rule::warning("addon-record", 36)
    },
    Rule {
        message: "CoreDNS' budget becomes maxUnavailable: 33%, and lets unready pods be evicted",
        remedy: "Expect slower drains where several nodes roll at once",
        check: |upgrade| hits(dns_budget(upgrade)),
        ..Rule::info("coredns-budget", 37)
    },
];

#[cfg(test)]
mod tests;

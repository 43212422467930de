//! Shows the simulated world as a read of a real cluster would.

use std::time::Duration;

use jiff::Timestamp;
use kops_etcd::{
    backup::{Backup, Backups},
    stored::{NodeConfig, Stored, StoredGroup, StoredManifest},
};
use kops_model::{
    Fault, FaultKind, Probe, Role,
    fixture::{Example, static_pod},
    spec::EtcdCluster,
};
use tokio::time::Instant;

use super::world::{ETCD_CLUSTERS, ETCD_IMAGE, Member, World};
use crate::reading::{LivePod, LivePods, Reading};

pub(super) const CONFIG_HASH: &str = "hash";

thread_local! {
    static NODE_CONFIG: NodeConfig = {
        let text = "KubernetesVersion: 1.35.0\ncontainerdConfig: {version: 2.1.0}";
        NodeConfig::parse(text.as_bytes(), CONFIG_HASH.into()).unwrap()
    };
}

pub(super) fn api_outage() -> Fault {
    Fault::new(FaultKind::Transient, "reach the API", "it did not answer")
}

pub(super) fn read(world: &World) -> Reading {
    let time = |instant: Instant| Timestamp::UNIX_EPOCH + Duration::from_hours(1) + (instant - world.began);
    let mut example = Example::default();
    let mut pods = LivePods::new();
    for member in &world.members {
        example = example.group(member.group.as_str(), Role::ControlPlane, 0);
        if member.is_launched() {
            add_instance(&mut example, member, time(member.machine.launched));
            pods.extend(live_pods(member));
        }
    }
    let clusters = &mut example.specs.cluster.spec.etcd_clusters;
    clusters.push(EtcdCluster { name: "events".into(), ..clusters[0].clone() });
    let mut snapshot = example.snapshot();
    snapshot.taken = time(Instant::now());
    let mut errors = Vec::new();
    if !world.api_answers() {
        snapshot.kube = None;
        snapshot.groups.iter_mut().flat_map(|group| &mut group.instances).for_each(|it| it.node = None);
        pods.clear();
        errors.push(api_outage());
    }
    Reading { stored: stored(world, snapshot.taken), snapshot, errors, skipped: Vec::new(), pods }
}

fn add_instance(example: &mut Example, member: &Member, launched: Timestamp) {
    let id = member.machine.id.as_str();
    example.add_instance(member.group.as_str(), id);
    example.machine(id).launched = launched;
    example.kube.pods.push(static_pod("etcd-manager-events", id).into());
    let info = &mut example.node(id).info;
    info.kubelet_version = "v1.35.0".into();
    info.container_runtime_version = "containerd://2.1.0".into();
    if !member.has_booted() {
        example.remove_node(id);
    } else if !member.serves() {
        example.kube.probes.insert(id.into(), Probe::Failed("etcd failed".into()));
    }
}

fn live_pods(member: &Member) -> LivePods {
    let pods = ETCD_CLUSTERS.iter().zip(&member.machine.loaded).map(|(etcd, file)| {
        let pod = LivePod {
            node: member.machine.id.as_str().into(),
            layout: file.parsed.layout,
            manager_image: file.parsed.manager_image().into(),
            images: vec![ETCD_IMAGE.into()],
        };
        ((member.group.clone(), etcd.to_string()), pod)
    });
    pods.collect()
}

fn stored(world: &World, now: Timestamp) -> Stored {
    let group = |member: &Member| {
        let manifests = member.stored.iter().enumerate().map(|(etcd, file)| StoredManifest {
            etcd: ETCD_CLUSTERS[etcd].into(),
            url: member.url(etcd),
            text: file.text.clone(),
            parsed: Ok(file.parsed.clone()),
        });
        let config = Some(NODE_CONFIG.with(Clone::clone));
        StoredGroup { name: member.group.clone(), config, manifests: manifests.collect() }
    };
    let etcd_version = Some("3.6.5".into());
    let newest = Some(Backup { name: String::new(), time: now, etcd_version, bytes: 1, complete: true });
    let backups = Backups { newest, ..Backups::default() };
    Stored {
        last_kops: None,
        groups: world.members.iter().map(group).collect(),
        backups: ETCD_CLUSTERS.map(|etcd| (etcd.into(), backups.clone())).into(),
    }
}

//! The calls of the Kubernetes API.

use std::sync::Arc;

use kops_model::{
    Fault, FaultKind, KubeView, NodeName, Probe,
    lease::{AnnotatedLease, Lease},
    marks::NodePatch,
    node::Node,
    pod::{Eviction, Pod},
};
use kops_roll::{Cluster, Leases, Right};

use super::{Client, never};
use crate::{
    faults::Op,
    harness::pause,
    kube::{RECORD, TAINT},
    world::{SECOND, World},
    write_logs,
};

impl Cluster for Client<'_> {
    async fn view(&self) -> Result<KubeView, Fault> {
        let world = &mut *self.world();
        // A cache goes on answering for a while before it finds that its watch is broken.
        if !world.api_is_up() && world.rng.bool() {
            return Err(Fault::new(FaultKind::Transient, "watch the cluster", "outage"));
        }
        let view = world.cache.read(world.now).clone();
        self.viewed.set(world.cache.shown);
        if world.cache.next_change().is_some() {
            world.strike("stale cache");
        }
        Ok(view)
    }

    async fn changed(&self) {
        loop {
            let delay = {
                let world = &mut *self.world();
                world.cache.read(world.now);
                if world.cache.shown != self.viewed.get() {
                    return;
                }
                let next = world.next_change().into_iter().chain(world.cache.next_change()).min();
                next.map_or(60 * SECOND, |at| at - world.now)
            };
            pause(delay).await;
        }
    }

    fn resync(&self) {}

    async fn nodes(&self) -> Result<Vec<Arc<Node>>, Fault> {
        self.cluster(|world| world.nodes()).await
    }

    async fn node(&self, name: &NodeName) -> Result<Option<Node>, Fault> {
        self.cluster(|world| world.vms[world.host_of(name.as_str())].node.as_deref().cloned()).await
    }

    async fn pods_on(&self, name: &NodeName) -> Result<Vec<Arc<Pod>>, Fault> {
        self.cluster(|world| {
            world
                .pods
                .iter()
                .map(|pod| &pod.pod)
                .filter(|pod| pod.node.as_ref() == Some(name))
                .cloned()
                .collect()
        })
        .await
    }

    async fn control_plane_pods(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.cluster(|world| {
            world.pods.iter().map(|pod| &pod.pod).filter(|pod| pod.traits.mirror).cloned().collect()
        })
        .await
    }

    async fn probe(&self, node: &NodeName, _: &str) -> Probe {
        let answer = self.cluster(|world| match world.vms[world.host_of(node.as_str())].serves {
            _ if world.proxy_closed => Probe::Closed("403".into()),
            true => Probe::Passed,
            false => Probe::Failed("[-]etcd failed".into()),
        });
        answer.await.unwrap_or_else(|fault| Probe::Failed(fault.cause))
    }

    async fn heartbeat(&self, name: &NodeName) -> Result<Option<String>, Fault> {
        self.request(Op::AskExtra, |world| {
            Ok(Some(world.vms[world.host_of(name.as_str())].silent_since.unwrap_or(world.now).to_string()))
        })
        .await
    }

    async fn allowed(&self, _: Right) -> Result<bool, Fault> {
        self.request(Op::AskExtra, |_| Ok(true)).await
    }

    async fn patch_node(&self, name: &NodeName, patch: &NodePatch) -> Result<(), Fault> {
        let op = match patch.annotations.get(RECORD).and_then(Option::as_deref) {
            _ if patch.taints.iter().flatten().any(|taint| taint.key == TAINT) => Op::Taint,
            Some(record) if record.contains("drain") => Op::Cordon,
            Some(_) => Op::DisableScaleDown,
            None => Op::Unmark,
        };
        let refuse = |world: &World, vm: usize| match &world.vms[vm].node {
            None => Some(FaultKind::NotFound),
            Some(node) => (node.resource_version != patch.resource_version).then_some(FaultKind::Conflict),
        };
        self.write(op, name.as_str(), refuse, |world, vm| world.edit_node(vm, |node| patch.apply(node))).await
    }

    async fn delete_node(&self, node: &Node) -> Result<(), Fault> {
        let refuse = |world: &World, vm: usize| {
            world.vms[vm].node.as_ref().is_none_or(|it| it.uid != node.uid).then_some(FaultKind::NotFound)
        };
        let delete = |world: &mut World, vm: usize| {
            world.vms[vm].node_was_deleted = true;
            world.delete_node(vm);
        };
        match self.write(Op::DeleteNode, node.name.as_str(), refuse, delete).await {
            Err(fault) if fault.kind == FaultKind::NotFound => Ok(()),
            result => result,
        }
    }

    async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.write(Op::Evict, pod.node.as_ref().unwrap().as_str(), never, |world, _| {
            world.evict(&pod.uid, false)
        })
        .await?
    }

    async fn would_evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.request(Op::ReadCluster, |world| world.evict(&pod.uid, true)).await
    }

    async fn record_event(&self, _: &Node, _: &str, _: &str, _: bool) -> Result<(), Fault> {
        self.request(Op::AskExtra, |_| Ok(())).await
    }
}

impl Leases for Client<'_> {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        self.request(Op::ReadLease, |world| Ok(world.lease.clone())).await
    }

    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault> {
        Ok(self.put_annotated_lease(&lease.clone().into()).await?.lease)
    }

    async fn annotated_lease(&self) -> Result<Option<AnnotatedLease>, Fault> {
        self.request(Op::ReadLease, |world| Ok(world.annotated_lease())).await
    }

    async fn put_annotated_lease(&self, new: &AnnotatedLease) -> Result<AnnotatedLease, Fault> {
        self.request(Op::PutLease, |world| {
            let lease = &new.lease;
            world.check_lease_version(lease)?;
            world.select_forced(lease);
            if world.lease.as_ref().is_none_or(|old| old.record != lease.record) {
                write_logs::log(world.now, self.run, format_args!("record {:?}", lease.record));
            }
            world.request_seen_at = new.request.as_ref().map(|_| world.request_seen_at.unwrap_or(world.now));
            Ok(world.store_lease(new))
        })
        .await
    }
}

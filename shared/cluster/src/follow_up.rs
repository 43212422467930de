//! Extra reads that validation needs only when a snapshot has a tainted Node, a dead pod or the marks of a roll.

use futures::{StreamExt, stream};
use kops_health::{FollowUp, Roll};
use kops_model::{Skipped, Standing, lease::Lease, snapshot::Snapshot};
use kops_roll::{
    Record,
    steering::{State, Traces},
};

use crate::{ClusterReading, Connection};

const CONCURRENT_READS: usize = 8;

impl Connection {
    /// Reads the pods of the Nodes that may be dedicated, the owners of dead pods, and the Lease of a roll.
    /// A cluster at rest has none of these, and costs no request. What cannot be read is recorded in `reading`.
    pub async fn follow_up(&self, reading: &mut ClusterReading) -> FollowUp {
        let mut found = FollowUp::default();
        // If the API cannot be reached, `reading` already has that error.
        let Ok(client) = self.client().await else { return found };
        let nodes = kops_health::nodes_that_may_be_dedicated(&reading.snapshot);
        let owners = kops_health::owners_of_dead_pods(&reading.snapshot);
        let read_owners = stream::iter(owners)
            .map(|owner| async move {
                let is_ready = client.is_fully_ready(&owner).await;
                (owner, is_ready)
            })
            .buffered(CONCURRENT_READS);
        let (pods, owners) = futures::join!(client.running_pods_on(&nodes), read_owners.collect::<Vec<_>>());

        match (pods, &mut reading.snapshot.kube) {
            (Ok(mut pods), Some(kube)) => {
                pods.retain(|pod| kube.pods.iter().all(|known| known.uid != pod.uid));
                kube.pods.extend(pods);
            }
            (Ok(_), None) => {}
            (Err(fault), _) => {
                found.unread_nodes = nodes;
                reading.errors.push(fault);
            }
        }
        let mut first_fault = None;
        for (owner, is_ready) in owners {
            match is_ready {
                Ok(true) => _ = found.whole_workloads.insert(owner),
                Ok(false) => {}
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        reading.skipped.extend(first_fault.map(|fault| Skipped::new("workloads of dead pods", fault)));
        if kops_health::shows_a_roll(&reading.snapshot) {
            match client.lease().await {
                Ok(lease) => found.roll = Some(roll(lease.as_ref(), &reading.snapshot)),
                Err(fault) => reading.skipped.push(Skipped::new("whether a roll is running", fault)),
            }
        }
        found
    }
}

fn roll(lease: Option<&Lease>, snapshot: &Snapshot) -> Roll {
    let record = lease.and_then(|lease| Record::parse(lease.record.as_deref()?));
    let (mut roll, mut traces) = (Roll::default(), Traces::Tidy);
    for (_, instance) in snapshot.instances().filter(|(_, it)| it.standing != Standing::Leaving) {
        let is_marked = instance.node.as_deref().is_some_and(kops_health::has_marks_of_a_roll);
        match &record {
            Some(record) if record.keeps(&instance.id) => _ = roll.kept.insert(instance.id.clone()),
            Some(record) if record.rejects(&instance.id) => {}
            _ if is_marked => traces = Traces::Marks,
            _ => {}
        }
    }
    let state = State::of(lease, traces, snapshot.taken);
    (roll.state, roll.description) = (state.name(), state.describe());
    roll.holder = lease.and_then(|lease| lease.holder.clone());
    roll
}

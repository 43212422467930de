//! Extra reads that validation needs only when a snapshot has a tainted Node or a dead pod.

use futures::{StreamExt, stream};
use kops_health::FollowUp;
use kops_model::Skipped;

use crate::{ClusterReading, Connection};

const CONCURRENT_READS: usize = 8;

impl Connection {
    /// Reads the pods of the Nodes that may be dedicated, and the owners of dead pods. A healthy cluster
    /// has neither, and costs no request. What cannot be read is recorded in `reading`.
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
        found
    }
}

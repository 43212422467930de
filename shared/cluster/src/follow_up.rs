//! The few further reads that decide whether an oddity in a snapshot is a failure.

use futures::{StreamExt, stream};
use kops_health::FollowUp;
use kops_model::Skipped;

use crate::{Connection, Inspection};

const AT_ONCE: usize = 8;

impl Connection {
    /// Reads the pods of the Nodes that may be dedicated, and the owners of dead pods. A healthy cluster
    /// has neither, and costs no request. What cannot be read is noted in `inspection`.
    pub async fn follow_up(&self, inspection: &mut Inspection) -> FollowUp {
        let mut found = FollowUp::default();
        // Without the API there is nothing to follow up, and the inspection holds the reason.
        let Ok(client) = self.client().await else { return found };
        let nodes = kops_health::nodes_that_may_be_dedicated(&inspection.snapshot);
        let owners = kops_health::owners_of_dead_pods(&inspection.snapshot);
        let read_owners = stream::iter(owners)
            .map(|owner| async move {
                let is_whole = client.is_fully_ready(&owner).await;
                (owner, is_whole)
            })
            .buffered(AT_ONCE);
        let (pods, owners) = futures::join!(client.running_pods_on(&nodes), read_owners.collect::<Vec<_>>());

        match (pods, &mut inspection.snapshot.kube) {
            (Ok(mut pods), Some(kube)) => {
                pods.retain(|pod| kube.pods.iter().all(|known| known.uid != pod.uid));
                kube.pods.extend(pods);
            }
            (Ok(_), None) => {}
            (Err(fault), _) => {
                found.unread_nodes = nodes;
                inspection.errors.push(fault);
            }
        }
        let mut unread = None;
        for (owner, is_whole) in owners {
            match is_whole {
                Ok(true) => _ = found.whole_workloads.insert(owner),
                Ok(false) => {}
                Err(fault) => unread = unread.or(Some(fault)),
            }
        }
        inspection.skipped.extend(unread.map(|fault| Skipped::new("workloads of dead pods", fault)));
        found
    }
}

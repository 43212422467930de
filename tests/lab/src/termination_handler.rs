//! Simulates the node termination handler, which kOps installs by default beside a hook on every group.
//!
//! It drains the Node of an instance that the hook holds, and then lets the instance go. If it finds no
//! Node, or cannot empty it, the hook runs its full time.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use http::Method;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::Object;
use crate::aws::Aws;
use crate::client::{JSON, pod_path, pods_on_path};
use crate::kubelet::Handles;
use crate::objects::{EXCLUDE_LABEL, NODES, needs_eviction};

/// The value that it gives the label which keeps a Node out of load balancers.
pub(crate) const NAME: &str = "aws-node-termination-handler";
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) async fn run(aws: Aws, lab: Handles) {
    let mut seen = BTreeSet::new();
    loop {
        sleep(PAUSE).await;
        // A test may keep the world locked for a while, which must not stall the runtime.
        let cloud = aws.clone();
        let Ok(held) = spawn_blocking(move || cloud.with(|world| world.awaiting_handler())).await else {
            return;
        };
        for id in held {
            if seen.insert(id.clone()) {
                tokio::spawn(release(id, aws.clone(), lab.clone()));
            }
        }
    }
}

async fn release(id: String, aws: Aws, lab: Handles) {
    // The recorder must list the pods before they go, to check whether the machine was drained.
    lab.recorder.wait_for_termination_checks().await;
    while lab.fleet.host(&id).is_some_and(|host| !host.is_gone()) {
        if can_work_on(&id, &lab) && drain(&id, &lab).await.is_ok() {
            drop(spawn_blocking(move || aws.with(|world| world.complete_termination_hook(&id))));
            return;
        }
        sleep(PAUSE).await;
    }
}

/// The handler runs on the control plane, so it needs a working node there besides the one that it drains.
fn can_work_on(id: &str, lab: &Handles) -> bool {
    let has_node = !lab.nodes.matching(|node| node.name() == id).is_empty();
    has_node && lab.fleet.hosts().iter().any(|host| host.serves() && host.machine.id != id)
}

/// As `kubectl drain` does, it lists the pods once, and takes no notice of those that come later.
async fn drain(id: &str, lab: &Handles) -> Result<()> {
    let marks = json!({"metadata": {"labels": {EXCLUDE_LABEL: NAME}}, "spec": {"unschedulable": true}});
    lab.client.patch(&format!("{NODES}/{id}"), &marks).await?;
    let mut left = lab.client.list(&pods_on_path(id)).await?;
    left.retain(needs_eviction);
    while !left.is_empty() {
        for pod in left.iter().filter(|pod| !pod.is_terminating()) {
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}});
            let path = format!("{}/eviction", pod_path(pod));
            lab.client.exchange(Method::POST, &path, JSON, eviction.to_string()).await?;
        }
        sleep(PAUSE).await;
        let mut now = lab.client.list(&pods_on_path(id)).await?;
        now.retain(|pod| left.iter().any(|old| old["metadata"]["uid"] == pod["metadata"]["uid"]));
        left = now;
    }
    Ok(())
}

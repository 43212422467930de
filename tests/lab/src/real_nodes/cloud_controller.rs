//! Does for a real Node what AWS' cloud controller and kops-controller do.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::POLL;
use crate::kubelet::Handles;
use crate::objects::{self, NODES, UNINITIALIZED_TAINT};
use crate::{Machine, Object};

/// Waits for the Node, gives it its labels and provider id, and lifts the taint that it registered with.
pub(super) async fn set_up_node(machine: &Machine, lab: &Handles) {
    while try_set_up(machine, lab).await.is_err() {
        sleep(POLL).await;
    }
}

async fn try_set_up(machine: &Machine, lab: &Handles) -> Result<()> {
    let node = lab.nodes.matching(|node| node.name() == machine.id).pop().context("it has not registered")?;
    let wanted = objects::node(machine, Value::Null, lab.fleet.kops_traits);
    let taints: Vec<_> =
        node["spec"]["taints"].each().filter(|it| it["key"] != UNINITIALIZED_TAINT).collect();
    let path = format!("{NODES}/{}", machine.id);
    // The patch replaces the whole list. The resource version keeps it from dropping a taint that is new.
    let patch = json!({
        "metadata": {"resourceVersion": node["metadata"]["resourceVersion"], "labels": wanted["metadata"]["labels"]},
        "spec": {"providerID": wanted["spec"]["providerID"], "taints": taints},
    });
    lab.client.patch(&path, &patch).await?;
    lab.client.patch_status(&path, &json!({"status": {"addresses": wanted["status"]["addresses"]}})).await?;
    Ok(())
}

/// Deletes the Node of an instance that has ended. Its pods are left to Kubernetes' garbage collector.
pub(super) async fn remove_node(id: &str, lab: &Handles) {
    lab.wait_until_node_may_go(id).await;
    while lab.client.delete(&format!("{NODES}/{id}"), &json!({})).await.is_err() {
        sleep(POLL).await;
    }
}

//! Writes to Nodes, and Events about them. Each is exactly one request, since only the caller knows whether to retry.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{self as core, Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kops_model::{Fault, NodeName, marks::NodePatch, node::Node};
use kube::core::params::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};

use crate::{
    client::Client,
    error::none_if_deleted,
    request::{BuildResult, builder_for, json_body},
};

const EVENT_TIMEOUT: Duration = Duration::from_secs(3);
/// Nodes have no namespace, and Kubernetes keeps their Events in this one.
const EVENT_NAMESPACE: &str = "default";
const COMPONENT: &str = "kops-rolling-update";

impl Client {
    /// Applies `patch`. Fails with a conflict if the Node has changed since the patch was made.
    pub async fn patch_node(&self, name: &NodeName, patch: &NodePatch) -> Result<(), Fault> {
        let request =
            self.build_request(format_args!("patch Node {name}"), || build_node_patch(name, patch))?;
        self.send_write(&request).await?;
        Ok(())
    }

    /// Deletes `node`. It is no error if that is gone, or if a later Node has its name. That one stays.
    pub async fn delete_node(&self, node: &Node) -> Result<(), Fault> {
        let request =
            self.build_request(format_args!("delete Node {}", node.name), || build_node_deletion(node))?;
        match self.send_write(&request).await {
            // The UID is the only precondition, so a conflict means that it differs.
            Err(error) if error.status() == Some(409) => Ok(()),
            result => none_if_deleted(result).map(drop),
        }
    }

    /// Records an Event on `node`, where `kubectl describe` shows it.
    pub async fn record_event(
        &self,
        node: &Node,
        reason: &str,
        message: &str,
        warning: bool,
    ) -> Result<(), Fault> {
        let build = || build_event(node, reason, message, if warning { "Warning" } else { "Normal" });
        let request = self.build_request(format_args!("record an Event on Node {}", node.name), build)?;
        self.send_write(&request.timeout(EVENT_TIMEOUT)).await?;
        Ok(())
    }
}

fn build_node_patch(name: &NodeName, patch: &NodePatch) -> BuildResult {
    builder_for::<core::Node>(None).patch(
        name.as_str(),
        &PatchParams::default(),
        &Patch::Merge(patch.to_json()),
    )
}

fn build_node_deletion(node: &Node) -> BuildResult {
    let same_uid = Preconditions { uid: Some(node.uid.clone()), resource_version: None };
    builder_for::<core::Node>(None)
        .delete(node.name.as_str(), &DeleteParams::default().preconditions(same_uid))
}

fn build_event(node: &Node, reason: &str, message: &str, event_type: &str) -> BuildResult {
    let now = Time(Timestamp::now());
    let event = Event {
        metadata: ObjectMeta { generate_name: Some(format!("{}-", node.name)), ..Default::default() },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(node.name.to_string()),
            uid: Some(node.uid.clone()),
            ..Default::default()
        },
        type_: Some(event_type.into()),
        reason: Some(reason.into()),
        message: Some(message.into()),
        source: Some(EventSource { component: Some(COMPONENT.into()), host: None }),
        reporting_component: Some(COMPONENT.into()),
        first_timestamp: Some(now.clone()),
        last_timestamp: Some(now),
        count: Some(1),
        ..Default::default()
    };
    builder_for::<Event>(Some(EVENT_NAMESPACE)).create(&PostParams::default(), json_body(&event)?)
}

//! The reads of Compute Engine's API, and the parts of its answers that a roll rests on.

use jiff::Timestamp;
use kops_model::{Fault, FaultKind};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Gce,
    names::{self, last_segment},
};
use crate::{
    json,
    rest::{Page, Request, Response, segment, unless_missing},
};

/// The label that has the cluster's name, with dashes.
const CLUSTER_LABEL: &str = "k8s-io-cluster-name";
/// An instance's user data makes up most of it, and is not needed.
const VM_FIELDS: &str = "id,name,status,creationTimestamp,lastStartTimestamp";

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ManagedGroup {
    pub(super) name: String,
    zone: String,
    #[serde(default)]
    pub(super) base_instance_name: String,
    #[serde(default)]
    pub(super) target_size: usize,
    #[serde(default)]
    instance_template: String,
    #[serde(default)]
    update_policy: Value,
    #[serde(default)]
    status: Value,
}

impl ManagedGroup {
    pub(super) fn zone(&self) -> &str {
        last_segment(&self.zone)
    }

    pub(super) fn template(&self) -> &str {
        last_segment(&self.instance_template)
    }

    pub(super) fn is_stable(&self) -> bool {
        self.status["isStable"] == true
    }

    /// Whether GCE is replacing its instances by itself.
    pub(super) fn is_updating_itself(&self) -> bool {
        self.update_policy["type"] == "PROACTIVE" && self.status["versionTarget"]["isReached"] != true
    }
}

/// A place in a managed instance group. It outlives the instance in it.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Member {
    pub(super) instance: String,
    /// Absent while there is no instance.
    pub(super) id: Option<String>,
    pub(super) current_action: String,
    /// The template that it should have. The old instance may still run.
    #[serde(default)]
    pub(super) version: Value,
    #[serde(default)]
    pub(super) last_attempt: Value,
}

impl Member {
    pub(super) fn name(&self) -> &str {
        last_segment(&self.instance)
    }

    /// Whether it still counts towards the group's size.
    pub(super) fn stays(&self) -> bool {
        !matches!(self.current_action.as_str(), "DELETING" | "ABANDONING")
    }
}

/// An instance.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Vm {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) status: String,
    pub(super) creation_timestamp: Timestamp,
    pub(super) last_start_timestamp: Option<Timestamp>,
}

/// Takes a list out of an answer, which leaves out the empty ones.
fn take_items<T: DeserializeOwned>(response: &Response, list: &mut Value) -> Result<Vec<T>, Fault> {
    Ok(serde_json::from_value::<Option<_>>(list.take())
        .map_err(|error| response.unexpected(&error))?
        .unwrap_or_default())
}

fn next_page(body: &Value) -> Option<String> {
    json::text(&body["nextPageToken"]).map(str::to_owned)
}

/// The object of a response, which can then be indexed for change.
fn object(response: &Response) -> Result<Value, Fault> {
    response.json().map(Value::Object)
}

impl Gce {
    /// The path of something in the cluster's project.
    pub(super) fn path(&self, rest: &str) -> String {
        format!("projects/{}/{rest}", segment(&self.project))
    }

    pub(super) fn group_path(&self, group: &ManagedGroup, method: &str) -> String {
        self.path(&format!(
            "zones/{}/instanceGroupManagers/{}/{method}",
            segment(group.zone()),
            segment(&group.name)
        ))
    }

    pub(super) fn instance_path(&self, zone: &str, name: &str) -> String {
        self.path(&format!("zones/{}/instances/{}", segment(zone), segment(name)))
    }

    /// Every page of the list that an answer has under `key`.
    pub(super) async fn list<T: DeserializeOwned>(
        &self,
        request: Request,
        key: &str,
    ) -> Result<Vec<T>, Fault> {
        let parse = |response: &Response| {
            let mut body = object(response)?;
            Ok(Page { items: take_items(response, &mut body[key])?, next: next_page(&body) })
        };
        self.api.read_pages(&request, "pageToken", parse).await
    }

    /// The request for a kind of resource in every zone.
    pub(super) fn in_all_zones(&self, noun: &str, kind: &str) -> Request {
        let step = format!("list the {noun} of {} (compute.{kind}.list)", self.cluster());
        Request::get(step, self.path(&format!("aggregated/{kind}"))).query("returnPartialSuccess", "true")
    }

    /// Narrows a list to what has the cluster's label.
    pub(super) fn labelled(&self, request: Request) -> Request {
        request.query("filter", &format!("labels.{CLUSTER_LABEL}={}", names::dashed(self.cluster())))
    }

    /// What [`Gce::in_all_zones`] finds in the cluster's region. An outage of another region does not matter,
    /// but a zone of ours that is left out must not pass for empty.
    pub(super) async fn list_in_region<T: DeserializeOwned>(
        &self,
        request: Request,
        kind: &str,
    ) -> Result<Vec<T>, Fault> {
        let is_ours = |scope: &str| {
            last_segment(scope).rsplit_once('-').is_some_and(|(region, _)| region == self.region)
        };
        let parse = |response: &Response| {
            let (mut body, mut items) = (object(response)?, Vec::new());
            let unreachable =
                json::items(&body["unreachables"]).filter_map(json::text).find(|it| is_ours(it));
            if let Some(zone) = unreachable {
                return Err(request.fault(FaultKind::Transient, format!("{zone} is unreachable")));
            }
            for (scope, found) in body["items"].as_object_mut().into_iter().flatten() {
                if let (true, Some(list)) = (is_ours(scope), found.get_mut(kind)) {
                    items.extend(take_items(response, list)?);
                }
            }
            Ok(Page { items, next: next_page(&body) })
        };
        self.api.read_pages(&request, "pageToken", parse).await
    }

    pub(super) fn list_members(&self, group: &ManagedGroup) -> Request {
        let step = format!("list the instances in {} (compute.instanceGroupManagers.list)", group.name);
        Request::post(step, self.group_path(group, "listManagedInstances"))
    }

    pub(super) async fn members(&self, group: &ManagedGroup) -> Result<Vec<Member>, Fault> {
        self.list(self.list_members(group), "managedInstances").await
    }

    /// The instances in `zone` that have the cluster's label.
    pub(super) async fn vms(&self, zone: &str) -> Result<Vec<Vm>, Fault> {
        let step = format!("list the instances of {} in {zone} (compute.instances.list)", self.cluster());
        let request = Request::get(step, self.path(&format!("zones/{}/instances", segment(zone))));
        self.list(
            self.labelled(request).query("fields", &format!("items({VM_FIELDS}),nextPageToken")),
            "items",
        )
        .await
    }

    pub(super) async fn vm(&self, zone: &str, name: &str) -> Result<Option<Vm>, Fault> {
        let step = format!("read the instance {name} (compute.instances.get)");
        let request = Request::get(step, self.instance_path(zone, name)).query("fields", VM_FIELDS);
        unless_missing(self.api.read_json(&request).await)
    }

    /// The disks that have the cluster's label.
    pub(super) async fn disks(&self) -> Result<Vec<Value>, Fault> {
        self.list_in_region(self.labelled(self.in_all_zones("disks", "disks")), "disks").await
    }

    /// The forwarding rules that have the cluster's label.
    pub(super) async fn forwarding_rules(&self) -> Result<Vec<Value>, Fault> {
        let step = format!("list the forwarding rules of {} (compute.forwardingRules.list)", self.cluster());
        let path = format!(
            "projects/{}/regions/{}/forwardingRules",
            segment(&self.network_project),
            segment(&self.region)
        );
        self.list(self.labelled(Request::get(step, path)), "items").await
    }

    /// The address of the API's load balancer. As in kOps, an external one wins, and then the lowest.
    pub(crate) async fn api_host(&self) -> Result<Option<String>, Fault> {
        let rules = self.forwarding_rules().await?;
        let of_api = rules
            .iter()
            .filter(|rule| json::text(&rule["name"]).is_some_and(|name| name.starts_with("api-")));
        let ranked = of_api.filter_map(|rule| {
            let is_internal =
                json::text(&rule["loadBalancingScheme"]).is_some_and(|it| it.starts_with("INTERNAL"));
            Some((is_internal, json::text(&rule["IPAddress"])?))
        });
        Ok(ranked.min().map(|(_, address)| address.to_owned()))
    }
}

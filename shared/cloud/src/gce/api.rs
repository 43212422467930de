//! The reads of Compute Engine's API, and the parts of its answers that a roll rests on.

use futures::future::try_join_all;
use jiff::Timestamp;
use kops_model::Fault;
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
            let mut body = Value::Object(response.json()?);
            // An empty list is left out.
            let items: Option<Vec<T>> =
                serde_json::from_value(body[key].take()).map_err(|error| response.unexpected(&error))?;
            Ok(Page { items: items.unwrap_or_default(), next: json::scalar(&body["nextPageToken"]) })
        };
        self.api.read_pages(&request, "pageToken", parse).await
    }

    /// The zones of the cluster's region. A group can have instances in one that its spec no longer names.
    async fn zones(&self) -> Result<&[String], Fault> {
        let read = async {
            let step = format!("list the zones of {} (compute.zones.list)", self.region);
            let request = Request::get(step, self.path("zones")).query("fields", "items(name),nextPageToken");
            let all: Vec<Value> = self.list(request, "items").await?;
            let is_ours =
                |zone: &String| zone.rsplit_once('-').is_some_and(|(region, _)| region == self.region);
            Ok(all.iter().filter_map(|zone| json::scalar(&zone["name"])).filter(is_ours).collect())
        };
        self.zones.get_or_try_init(|| read).await.map(Vec::as_slice)
    }

    fn in_zone(&self, zone: &str, kind: &str) -> Request {
        let step = format!("list the {kind} of {} in {zone} (compute.{kind}.list)", self.cluster());
        Request::get(step, self.path(&format!("zones/{}/{kind}", segment(zone))))
    }

    /// Narrows a list to what has the cluster's label.
    pub(super) fn labelled(&self, request: Request) -> Request {
        request.query("filter", &format!("labels.{CLUSTER_LABEL}={}", names::dashed(self.cluster())))
    }

    /// The resources of a `kind` in the cluster's region. A list of all regions would take one call, but an
    /// outage of any zone in the world could fail it.
    pub(super) async fn list_in_region<T: DeserializeOwned>(
        &self,
        kind: &str,
        narrow: impl Fn(Request) -> Request,
    ) -> Result<Vec<T>, Fault> {
        let lists =
            self.zones().await?.iter().map(|zone| self.list(narrow(self.in_zone(zone, kind)), "items"));
        Ok(try_join_all(lists).await?.into_iter().flatten().collect())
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
        let request = self.in_zone(zone, "instances");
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
        self.list_in_region("disks", |request| self.labelled(request)).await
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

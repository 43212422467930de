//! The list of all that a cluster has in its cloud, for a dump.

use futures::future::LocalBoxFuture;
use kops_model::{Fault, InstanceId};
use serde_json::{Value, json};

use crate::{
    hosts::{Host, Hosts},
    json,
};

/// What a dump asks of a cloud.
pub trait Inventory {
    /// What messages call the cloud, such as `AWS`.
    fn cloud_name(&self) -> &'static str;

    /// The cluster's instances and its bastion. Fails only if the instances cannot be listed.
    fn hosts(&self) -> LocalBoxFuture<'_, Result<Hosts, Fault>>;

    /// Lists what kOps lists, and if `detailed` all else that helps to debug a cluster. Results and
    /// failures go to `report` as they arrive.
    fn list_resources<'a>(&'a self, detailed: bool, report: &'a dyn Fn(Progress)) -> LocalBoxFuture<'a, ()>;

    /// The key and value that kOps' listing has for this kind besides its `resources`, such as `subnets`.
    fn listing_section(&self, kind: Kind, found: &[Resource]) -> Option<(&'static str, Value)>;

    /// The entry for a resource among the `resources` of kOps' listing, if it has one.
    fn listing_entry(&self, kind: Kind, resource: Resource) -> Option<Value> {
        Some(json!({"id": resource.id, "type": kind.listed_as?, "raw": resource.raw}))
    }

    /// Whether [`Inventory::console`] can work.
    fn has_consoles(&self) -> bool {
        true
    }

    /// All that the cloud keeps of an instance's console output.
    fn console<'a>(&'a self, id: &'a InstanceId) -> LocalBoxFuture<'a, Result<String, Fault>>;
}

/// One resource in the cloud.
#[derive(Debug, Clone, PartialEq)]
pub struct Resource {
    /// What the cloud's API identifies it by.
    pub id: String,
    /// Some of its fields, under the names in the cloud's API. Empty ones are left out, and tags are sorted.
    pub raw: Value,
}

/// A kind of resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kind {
    /// Its name, in the plural, such as `route-tables`.
    pub name: &'static str,
    /// Its `type` in kOps' listing, if it is in there.
    pub listed_as: Option<&'static str>,
}

impl Kind {
    pub(crate) const fn listed(name: &'static str, listed_as: &'static str) -> Self {
        Self { name, listed_as: Some(listed_as) }
    }

    pub(crate) const fn extra(name: &'static str) -> Self {
        Self { name, listed_as: None }
    }
}

/// A step of an inventory.
#[derive(Debug)]
pub enum Progress {
    /// This kind is being asked for.
    Asked(Kind),
    /// What there is of this kind, by id.
    Answered(Kind, Result<Vec<Resource>, Fault>),
    /// The first kind cannot be asked for, since the second could not be read.
    Blocked(Kind, Kind),
    /// The running instances. It comes again once their users are known.
    Running(Vec<Host>),
}

/// Lists the kinds of a cloud whose API gives JSON. Each kind fails by itself.
pub(crate) struct Lister<'a> {
    pub(crate) detailed: bool,
    pub(crate) report: &'a dyn Fn(Progress),
}

impl Lister<'_> {
    /// Runs `read` if its kind is wanted, and reports the result. `id` is the field that names a resource.
    pub(crate) async fn list(
        &self,
        kind: Kind,
        id: &str,
        read: LocalBoxFuture<'_, Result<Vec<Value>, Fault>>,
    ) {
        if kind.listed_as.is_none() && !self.detailed {
            return;
        }
        (self.report)(Progress::Asked(kind));
        let resource = |raw: Value| Resource { id: json::scalar(&raw[id]).unwrap_or_default(), raw };
        let mut found = read.await.map(|all| Vec::from_iter(all.into_iter().map(resource)));
        if let Ok(found) = &mut found {
            found.sort_by(|a, b| a.id.cmp(&b.id));
        }
        (self.report)(Progress::Answered(kind, found));
    }

    /// Reports those of `hosts` that run.
    pub(crate) fn running(&self, hosts: impl Iterator<Item = Host>) {
        let mut running: Vec<_> = hosts.filter(|host| host.running).collect();
        running.sort_by(|a, b| a.id.cmp(&b.id));
        (self.report)(Progress::Running(running));
    }
}

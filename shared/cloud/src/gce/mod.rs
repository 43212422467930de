//! Google Compute Engine. An instance group is one managed instance group in each of its zones.

mod api;
mod fleet;
mod inventory;
mod login;
mod machines;
mod names;
mod provider;
mod replace;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use kops_model::{Fault, spec::Specs};
use tokio::sync::OnceCell;

use self::{api::Member, fleet::Template, machines::Placement};
use crate::{ConnectOptions, json, rest::Client};

/// One cluster's resources on GCE.
#[derive(Debug)]
pub struct Gce {
    api: Client,
    specs: Specs,
    project: String,
    /// The project that has the network. With a shared VPC it is another.
    network_project: String,
    network: Option<String>,
    region: String,
    zones: OnceCell<Vec<String>>,
    cache: Mutex<Cache>,
}

#[derive(Debug, Default)]
struct Cache {
    /// By name. A template never changes.
    templates: BTreeMap<String, Arc<Template>>,
    /// By managed instance group, as they were last read.
    members: BTreeMap<String, Vec<Member>>,
    /// By instance name.
    placements: BTreeMap<String, Placement>,
    /// The `requestId` of each write whose outcome is not known, by its step.
    open_requests: BTreeMap<String, String>,
}

impl Gce {
    /// Makes no call.
    pub(crate) fn connect(options: &ConnectOptions<'_>) -> Result<Self, Fault> {
        let spec = &(options.documents)().cluster["spec"];
        let missing = |field| options.rejected(format!("its spec has no {field}"));
        let project = json::text(&spec["project"]).ok_or_else(|| missing("project"))?;
        let region = json::items(&spec["subnets"]).filter_map(|subnet| json::text(&subnet["region"])).last();
        let region = region.ok_or_else(|| missing("subnet with a region"))?;
        tracing::info!("GCE project {project}, region {region}");
        let network = json::text(&spec["networkID"]);
        Ok(Self {
            api: login::compute(options.sessions),
            specs: options.specs.clone(),
            project: project.into(),
            network_project: network
                .and_then(|id| id.split_once('/'))
                .map_or(project, |(host, _)| host)
                .into(),
            network: network.map(|id| names::last_segment(id).into()),
            region: region.into(),
            zones: OnceCell::new(),
            cache: Mutex::default(),
        })
    }

    fn cluster(&self) -> &str {
        &self.specs.cluster.name
    }
}

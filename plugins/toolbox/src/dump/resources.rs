//! Every listable Kubernetes resource, and the pods' logs, under kOps' file names.

mod discovery;
mod lists;
mod logs;

use std::cell::RefCell;

use futures::future::join_all;
use kops_cli::terminal;
use kops_kube::Client;
use serde_json::Value;
use tokio::sync::{OnceCell, Semaphore};

use self::{
    discovery::{Group, Resource},
    lists::Lists,
    logs::Logs,
};
use super::Dump;
use crate::bundle::BundlePath;

/// Each list holds one object in memory and one file open.
const MAX_CONCURRENT_LISTS: usize = 8;
/// Discovery has a limit of its own, so that an API group that hangs does not delay any list.
const MAX_CONCURRENT_DISCOVERIES: usize = 16;
/// kOps writes an empty list for each resource in each namespace. Beyond this many namespaces those
/// files would dwarf the dump, and only `default` and `kube-system` get them.
const MAX_NAMESPACES: usize = 200;

fn cluster_info() -> BundlePath {
    BundlePath::new(["cluster-info"])
}

struct Collector<'a> {
    dump: &'a Dump<'a>,
    client: &'a Client,
    lists: Semaphore,
    discoveries: Semaphore,
    namespaces: OnceCell<Vec<String>>,
}

pub(super) async fn collect(dump: &Dump<'_>) {
    let found = async {
        let client = dump.connection.client().await?;
        discovery::groups(client).await.map(|groups| (client, groups))
    };
    let (client, groups) = match found.await {
        Ok(found) => found,
        Err(fault) => return dump.bundle.fail(&cluster_info(), fault),
    };
    let collector = Collector {
        dump,
        client,
        lists: Semaphore::new(MAX_CONCURRENT_LISTS),
        discoveries: Semaphore::new(MAX_CONCURRENT_DISCOVERIES),
        namespaces: OnceCell::new(),
    };
    let logs = RefCell::new(Logs::default());
    let bar = terminal::bar("Resources [{bar:30}] {pos}/{len}", 0, None);
    terminal::log_without_bars(&format!("Listing the resources of {} API groups.", groups.len()));
    join_all(groups.iter().map(async |group| {
        let resources = collector.discover(group).await;
        bar.inc_length(resources.len() as u64);
        join_all(resources.iter().map(async |resource| {
            let is_pods = resource.qualified == "pods";
            let inspect = |item: &Value| {
                if is_pods {
                    logs.borrow_mut().add(item);
                }
            };
            collector.save(resource, inspect).await;
            bar.inc(1);
            if is_pods {
                Box::pin(logs.take().save(dump, client)).await;
            }
        }))
        .await;
    }))
    .await;
    terminal::log_without_bars(&format!("Done with {} resources and the pods' logs.", bar.position()));
}

impl Collector<'_> {
    async fn discover(&self, group: &Group) -> Vec<Resource> {
        let _permit = self.discoveries.acquire().await;
        let (bundle, name) = (self.dump.bundle, cluster_info().join(&group.index_name()));
        let (resources, fault) = bundle.track(&name, Box::pin(group.resources(self.client))).await;
        if let Some(fault) = fault {
            bundle.fail(&name, fault);
        }
        resources
    }

    /// Lists one resource across namespaces. `inspect` sees each object once, before it is redacted.
    async fn save(&self, resource: &Resource, inspect: impl Fn(&Value)) {
        let _permit = self.lists.acquire().await;
        let lists = RefCell::new(Lists::start(self.dump.bundle, resource, self.dump.flags.output));
        let take = |item: Value| {
            let mut lists = lists.borrow_mut();
            if lists.is_new(&item) {
                inspect(&item);
                lists.add(item);
            }
            None::<()>
        };
        match Box::pin(self.client.list_served_json(&resource.path, take)).await {
            Ok(_) if resource.namespaced => {
                let namespaces = self.namespaces.get_or_init(|| Box::pin(self.read_namespaces())).await;
                lists.into_inner().finish(namespaces);
            }
            Ok(_) => lists.into_inner().finish(&[String::new()]),
            Err(fault) => lists.into_inner().fail(&fault),
        }
    }

    /// The namespaces that get a file even for an empty list. A failure is not recorded here, since the
    /// list of the resource `namespaces` records it too.
    async fn read_namespaces(&self) -> Vec<String> {
        let name = |item: Value| item["metadata"]["name"].as_str().map(String::from);
        let names = self.client.list_json("/api/v1/namespaces", name).await.ok();
        match names {
            Some(names) if names.len() <= MAX_NAMESPACES => names,
            _ => vec!["default".into(), "kube-system".into()],
        }
    }
}

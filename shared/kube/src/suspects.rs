//! The pods that validation needs, found without reading every pod.
//!
//! No selector tells priority or readiness. But the printed table of all pods is a thirtieth of their
//! JSON and shows which are not plainly well, and only those are read in full.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, future::try_join, stream};
use kops_model::{Fault, FaultKind, NodeName, pod::Pod};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Client,
    client::Call,
    list::Reading,
    wire::{Resource, WirePod},
};

const TABLE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";
const NOT_SUCCEEDED: &str = "status.phase!=Succeeded";
const RUNNING: &str = "status.phase=Running";
/// The server goes through every pod for each name, so beyond this one full list is cheaper.
const MOST_SUSPECTS: usize = 48;
const AT_ONCE: usize = 8;

/// The names of the pods that a table does not show to be well.
#[derive(Default)]
struct Suspects {
    columns: Vec<String>,
    names: BTreeSet<String>,
    /// There are too many, or a row could not be read.
    given_up: bool,
}

impl Suspects {
    fn take(&mut self, array: &str, item: &[u8]) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        struct Column {
            name: String,
        }
        #[derive(Deserialize)]
        struct Row {
            cells: Vec<Value>,
        }

        match array {
            "columnDefinitions" => self.columns.push(serde_json::from_slice::<Column>(item)?.name),
            "rows" if !self.given_up => {
                let row: Row = serde_json::from_slice(item)?;
                self.given_up = self.note(&row.cells).is_none() || self.names.len() > MOST_SUSPECTS;
            }
            _ => {}
        }
        Ok(())
    }

    fn note(&mut self, cells: &[Value]) -> Option<()> {
        let cell = |name: &str| cells.get(self.columns.iter().position(|column| column == name)?)?.as_str();
        let (ready, all) = cell("Ready")?.split_once('/')?;
        if cell("Status")? != "Running" || ready != all {
            self.names.insert(cell("Name")?.into());
        }
        Some(())
    }
}

impl Client {
    /// The control plane's pods, and every critical pod that may fail validation.
    ///
    /// The latter come from the server's cache: good for looking, never the ground for a disruption.
    pub async fn pods_for_validation(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.beside_control_plane(self.failing_by_table()).await
    }

    /// The same as [`Self::pods_for_validation`], from one streamed list of all pods.
    pub async fn pods_for_validation_in_full(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.beside_control_plane(self.failing(NOT_SUCCEEDED.into(), "0")).await
    }

    /// The running pods on `nodes`, from the server's cache.
    pub async fn running_pods_on(&self, nodes: &BTreeSet<NodeName>) -> Result<Vec<Arc<Pod>>, Fault> {
        let read = async |fields: String| {
            let call = self.listing::<WirePod>().with("fieldSelector", &fields);
            let keep =
                |pod: WirePod| nodes.contains(pod.node_name()?).then(|| pod.into_model(self.interner()));
            Ok(self.list(&call, Reading::Cached("0"), keep).await?.0)
        };
        if nodes.len() > MOST_SUSPECTS {
            return read(RUNNING.into()).await;
        }
        let reads = nodes.iter().map(|node| read(format!("{RUNNING},spec.nodeName={node}")));
        stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(AT_ONCE).try_concat().await
    }

    async fn beside_control_plane(
        &self,
        failing: impl Future<Output = Result<Vec<Arc<Pod>>, Fault>>,
    ) -> Result<Vec<Arc<Pod>>, Fault> {
        let (mut pods, failing) = try_join(self.control_plane_pods(), failing).await?;
        pods.extend(failing);
        // The sort is stable, so of two readings of a pod the consistent one stays.
        pods.sort_by(|a, b| (&a.traits.namespace, &a.name).cmp(&(&b.traits.namespace, &b.name)));
        pods.dedup_by(|a, b| a.traits.namespace == b.traits.namespace && a.name == b.name);
        Ok(pods)
    }

    async fn failing(&self, fields: String, version: &str) -> Result<Vec<Arc<Pod>>, Fault> {
        let call = self.listing::<WirePod>().with("fieldSelector", &fields);
        let keep = |pod: WirePod| pod.may_fail_validation().then(|| pod.into_model(self.interner()));
        Ok(self.list(&call, Reading::Cached(version), keep).await?.0)
    }

    async fn failing_by_table(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        let call = Call { accept: TABLE, ..self.listing::<WirePod>() }
            .with("fieldSelector", NOT_SUCCEEDED)
            .with("includeObject", "None")
            .with("resourceVersion", "0");
        let (suspects, table) = match self.retrying(|| self.page(&call, Suspects::take)).await {
            Ok((suspects, table))
                if table.kind == "Table" && table.metadata.next.is_empty() && !suspects.given_up =>
            {
                (suspects, table)
            }
            Err(failure) if failure.fault.kind != FaultKind::Rejected => return Err(failure.fault),
            _ => return self.failing(NOT_SUCCEEDED.into(), "0").await,
        };
        // Another server may answer, and its cache must not be older than the table.
        let version = table.metadata.resource_version.as_str();
        let reads =
            suspects.names.into_iter().map(|name| self.failing(format!("metadata.name={name}"), version));
        stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(AT_ONCE).try_concat().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(columns: &[&str], rows: impl IntoIterator<Item = [String; 3]>) -> Suspects {
        let mut suspects = Suspects::default();
        let columns = columns.iter().map(|name| ("columnDefinitions", serde_json::json!({"name": name})));
        for (array, item) in
            columns.chain(rows.into_iter().map(|row| ("rows", serde_json::json!({"cells": row}))))
        {
            suspects.take(array, item.to_string().as_bytes()).unwrap();
        }
        suspects
    }

    #[test]
    fn whatever_is_not_running_and_wholly_ready_is_a_suspect() {
        let rows = [
            ["a", "2/2", "Running"],
            ["b", "1/2", "Running"],
            ["c", "1/1", "Unknown"],
            ["d", "0/1", "Completed"],
        ];
        let suspects = read(&["Name", "Ready", "Status"], rows.map(|row| row.map(String::from)));
        assert!(!suspects.given_up && suspects.names.iter().eq(["b", "c", "d"]));
    }

    #[test]
    fn a_table_with_other_columns_or_many_suspects_is_given_up() {
        let rows = |count| (0..count).map(|n: usize| [n.to_string(), "0/1".into(), "Pending".into()]);
        assert!(read(&["Name", "Created At"], rows(1)).given_up);
        let many = read(&["Name", "Ready", "Status"], rows(1000));
        assert!(many.given_up && many.names.len() == MOST_SUSPECTS + 1);
    }
}

//! Finds the pods that validation needs without reading every pod.
//!
//! No selector filters by priority or readiness. But the table that `kubectl get pods` prints is a
//! thirtieth of the size of the pods' JSON. It shows which pods are unready, and only those are read.

use std::{collections::BTreeSet, sync::Arc};

use futures::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, try_join},
    stream,
};
use kops_model::{Fault, FaultKind, NodeName, pod::Pod};
use serde::Deserialize;
use serde_json::Value;

use crate::{client::Client, list::ListMode, wire::WirePod};

const TABLE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";
const NOT_SUCCEEDED: &str = "status.phase!=Succeeded";
const RUNNING: &str = "status.phase=Running";
/// The API server scans every pod for each filtered list, so beyond this many one full list is cheaper.
const MAX_FILTERED_LISTS: usize = 48;
const CONCURRENT_LISTS: usize = 8;

/// What is kept of the table of all pods.
#[derive(Default)]
struct PodTable {
    columns: Vec<String>,
    /// The names of the pods that are not Running with every container ready.
    unready_pods: BTreeSet<String>,
    /// Too many pods are unready, or a row could not be understood.
    needs_full_list: bool,
}

impl PodTable {
    fn add_item(&mut self, array: &str, item: &[u8]) -> serde_json::Result<()> {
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
            "rows" if !self.needs_full_list => {
                let row: Row = serde_json::from_slice(item)?;
                let is_understood = self.add_row(&row.cells).is_some();
                self.needs_full_list = !is_understood || self.unready_pods.len() > MAX_FILTERED_LISTS;
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns `None` if the row lacks a cell that we need.
    fn add_row(&mut self, cells: &[Value]) -> Option<()> {
        let cell = |name: &str| cells.get(self.columns.iter().position(|column| column == name)?)?.as_str();
        let (ready, total) = cell("Ready")?.split_once('/')?;
        if cell("Status")? != "Running" || ready != total {
            self.unready_pods.insert(cell("Name")?.into());
        }
        Some(())
    }
}

type PodsFuture<'a> = BoxFuture<'a, Result<Vec<Arc<Pod>>, Fault>>;

impl Client {
    /// The control plane's pods, and every critical pod that may fail validation.
    ///
    /// The latter come from the API server's cache and may be stale, so never base a disruption on them.
    pub async fn pods_for_validation(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.with_control_plane_pods(self.failing_pods_from_table()).await
    }

    /// The same as [`Self::pods_for_validation`], from one streamed list of all pods.
    pub async fn pods_for_validation_in_full(&self) -> Result<Vec<Arc<Pod>>, Fault> {
        self.with_control_plane_pods(self.failing_pods(NOT_SUCCEEDED, "0")).await
    }

    /// The running pods on `nodes`, from the API server's cache.
    pub async fn running_pods_on(&self, nodes: &BTreeSet<NodeName>) -> Result<Vec<Arc<Pod>>, Fault> {
        let is_on_nodes = |pod: &WirePod| pod.node_name().is_some_and(|node| nodes.contains(node));
        let list = |field_selector: &str| {
            let request = self.list_request::<WirePod>().query("fieldSelector", field_selector);
            self.list_pods(request, ListMode::Cached("0"), &is_on_nodes)
        };
        if nodes.len() > MAX_FILTERED_LISTS {
            return list(RUNNING).await;
        }
        let lists = nodes.iter().map(|node| list(&format!("{RUNNING},spec.nodeName={node}"))).collect();
        concatenate(lists).await
    }

    async fn with_control_plane_pods(&self, others: PodsFuture<'_>) -> Result<Vec<Arc<Pod>>, Fault> {
        let (mut pods, other_pods) = try_join(self.control_plane_pods(), others).await?;
        pods.extend(other_pods);
        // The sort is stable, so a pod that is in both lists keeps its consistent version.
        pods.sort_by(|a, b| (&a.traits.namespace, &a.name).cmp(&(&b.traits.namespace, &b.name)));
        pods.dedup_by(|a, b| a.traits.namespace == b.traits.namespace && a.name == b.name);
        Ok(pods)
    }

    /// The pods that match `field_selector` and may fail validation.
    fn failing_pods<'a>(&'a self, field_selector: &str, resource_version: &'a str) -> PodsFuture<'a> {
        let request = self.list_request::<WirePod>().query("fieldSelector", field_selector);
        self.list_pods(request, ListMode::Cached(resource_version), &WirePod::may_fail_validation)
    }

    /// Falls back on one full list if the server gives no table that we can use.
    fn failing_pods_from_table(&self) -> PodsFuture<'_> {
        Box::pin(async move {
            let request = self
                .list_request::<WirePod>()
                .accept(TABLE)
                .query("fieldSelector", NOT_SUCCEEDED)
                .query("includeObject", "None")
                .query("resourceVersion", "0");
            let full_list = || self.failing_pods(NOT_SUCCEEDED, "0");
            let (table, envelope) =
                match self.retry_read(|| self.read_page(&request, PodTable::add_item)).await {
                    Ok(page) => page,
                    Err(error) if error.fault.kind == FaultKind::Rejected => return full_list().await,
                    Err(error) => return Err(error.fault),
                };
            if envelope.kind != "Table"
                || !envelope.metadata.continue_token.is_empty()
                || table.needs_full_list
            {
                return full_list().await;
            }
            // Another API server may answer these, and its cache must not be older than the table.
            let version = &envelope.metadata.resource_version;
            let lists = table
                .unready_pods
                .iter()
                .map(|name| self.failing_pods(&format!("metadata.name={name}"), version))
                .collect();
            concatenate(lists).await
        })
    }
}

/// Runs a few of `lists` at a time, and returns the pods of all in any order.
fn concatenate(lists: Vec<PodsFuture<'_>>) -> PodsFuture<'_> {
    Box::pin(stream::iter(lists).buffer_unordered(CONCURRENT_LISTS).try_concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(columns: &[&str], rows: impl IntoIterator<Item = [String; 3]>) -> PodTable {
        let mut table = PodTable::default();
        let columns = columns.iter().map(|name| ("columnDefinitions", serde_json::json!({"name": name})));
        for (array, item) in
            columns.chain(rows.into_iter().map(|row| ("rows", serde_json::json!({"cells": row}))))
        {
            table.add_item(array, item.to_string().as_bytes()).unwrap();
        }
        table
    }

    #[test]
    fn a_pod_is_unready_unless_it_is_running_with_every_container_ready() {
        let rows = [
            ["a", "2/2", "Running"],
            ["b", "1/2", "Running"],
            ["c", "1/1", "Unknown"],
            ["d", "0/1", "Completed"],
        ];
        let table = read(&["Name", "Ready", "Status"], rows.map(|row| row.map(String::from)));
        assert!(!table.needs_full_list && table.unready_pods.iter().eq(["b", "c", "d"]));
    }

    #[test]
    fn a_table_with_other_columns_or_many_unready_pods_needs_the_full_list() {
        let rows = |count| (0..count).map(|n: usize| [n.to_string(), "0/1".into(), "Pending".into()]);
        assert!(read(&["Name", "Created At"], rows(1)).needs_full_list);
        let many = read(&["Name", "Ready", "Status"], rows(1000));
        assert!(many.needs_full_list && many.unready_pods.len() == MAX_FILTERED_LISTS + 1);
    }
}

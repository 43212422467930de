//! Reads of the workloads that own pods.

use futures::future::{BoxFuture, join_all};
use kops_model::{
    Fault,
    pod::{EmptyWorkload, SystemImage, Workload},
};

use crate::{client::Client, list::ListMode, request::Request, wire::WireWorkload};

/// What is kept of one workload of a list.
struct WorkloadSummary {
    empty: Option<EmptyWorkload>,
    images: Vec<SystemImage>,
}

impl Client {
    /// The critical workloads that should have pods and have none, and the images of the workloads in
    /// `kube-system`. Both come from the API server's cache.
    pub async fn workloads(&self) -> Result<(Vec<EmptyWorkload>, Vec<SystemImage>), Fault> {
        let (empty, images, faults) = self.readable_workloads().await;
        match faults.into_iter().next() {
            Some(fault) => Err(fault),
            None => Ok((empty, images)),
        }
    }

    /// The same as [`Self::workloads`] for the kinds that can be listed, with the faults of the others.
    pub async fn readable_workloads(&self) -> (Vec<EmptyWorkload>, Vec<SystemImage>, Vec<Fault>) {
        let lists = ["DaemonSet", "Deployment", "StatefulSet"].map(|kind| self.list_summaries(kind));
        let (mut empty, mut images, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for list in join_all(lists).await {
            match list {
                Ok(summaries) => {
                    for summary in summaries {
                        empty.extend(summary.empty);
                        images.extend(summary.images);
                    }
                }
                Err(fault) => faults.push(fault),
            }
        }
        empty.sort_by(|a: &EmptyWorkload, b| a.workload.cmp(&b.workload));
        (empty, images, faults)
    }

    fn list_summaries(&self, kind: &'static str) -> BoxFuture<'_, Result<Vec<WorkloadSummary>, Fault>> {
        Box::pin(async move {
            let request =
                self.get_request(format!("list {kind}s"), format!("/apis/apps/v1/{}s", kind.to_lowercase()));
            let summarize = |workload: WireWorkload| {
                let images = workload.system_images(kind);
                let empty = workload.into_empty_workload(kind);
                (empty.is_some() || !images.is_empty()).then_some(WorkloadSummary { empty, images })
            };
            Ok(self.list(&request, ListMode::Cached("0"), summarize).await?.items)
        })
    }

    /// Whether all the desired pods of `workload` are ready, or for a Job whether it has completed. False
    /// for a workload that does not exist, or whose kind we do not know.
    pub async fn is_fully_ready(&self, workload: &Workload) -> Result<bool, Fault> {
        let Workload { kind, namespace, name } = workload;
        let api = match kind.as_str() {
            "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet" => "apis/apps/v1",
            "Job" => "apis/batch/v1",
            "ReplicationController" => "api/v1",
            _ => return Ok(false),
        };
        // The request is a list, so that it needs no more permissions than `workloads` does.
        let path = format!("/{api}/namespaces/{namespace}/{}s", kind.to_lowercase());
        let request = self
            .get_request(format_args!("read {workload}"), path)
            .query("fieldSelector", &format!("metadata.name={name}"));
        Ok(self.list_readiness(request, kind).await? == [true])
    }

    fn list_readiness<'a>(
        &'a self,
        request: Request,
        kind: &'a str,
    ) -> BoxFuture<'a, Result<Vec<bool>, Fault>> {
        Box::pin(async move {
            let is_ready = |workload: WireWorkload| Some(workload.is_fully_ready(kind));
            Ok(self.list(&request, ListMode::Consistent, is_ready).await?.items)
        })
    }
}

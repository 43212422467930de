//! Reads of the workloads that own pods.

use futures::future::join_all;
use kops_model::{
    Fault,
    pod::{EmptyWorkload, SystemImage, Workload},
};

use crate::{Client, list::Reading, wire::WireWorkload};

impl Client {
    /// The critical workloads that want pods and have none, and the images of those in `kube-system`,
    /// from the server's cache.
    pub async fn workloads(&self) -> Result<(Vec<EmptyWorkload>, Vec<SystemImage>), Fault> {
        let (empty, images, faults) = self.readable_workloads().await;
        faults.into_iter().next().map_or(Ok((empty, images)), Err)
    }

    /// The same as [`Self::workloads`] for the kinds that can be listed, with the faults of the others.
    pub async fn readable_workloads(&self) -> (Vec<EmptyWorkload>, Vec<SystemImage>, Vec<Fault>) {
        let lists = ["DaemonSet", "Deployment", "StatefulSet"].map(|kind| async move {
            let call = self.call(format!("list {kind}s"), format!("/apis/apps/v1/{}s", kind.to_lowercase()));
            let keep = |item: WireWorkload| {
                let (images, empty) = (item.system_images(kind), item.into_empty_workload(kind));
                (empty.is_some() || !images.is_empty()).then_some((empty, images))
            };
            self.list(&call, Reading::Cached("0"), keep).await
        });
        let (mut empty, mut images, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for list in join_all(lists).await {
            match list {
                Ok((items, _)) => {
                    for item in items {
                        empty.extend(item.0);
                        images.extend(item.1);
                    }
                }
                Err(failure) => faults.push(failure.fault),
            }
        }
        empty.sort_by(|a: &EmptyWorkload, b| a.workload.cmp(&b.workload));
        (empty, images, faults)
    }

    /// Whether `workload` has all the ready pods that it wants, or as a Job has completed. One that is
    /// absent, or of a kind that we do not know, has not.
    pub async fn is_whole(&self, workload: &Workload) -> Result<bool, Fault> {
        let Workload { kind, namespace, name } = workload;
        let api = match kind.as_str() {
            "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet" => "apis/apps/v1",
            "Job" => "apis/batch/v1",
            "ReplicationController" => "api/v1",
            _ => return Ok(false),
        };
        // It is a list, so that it needs no further right than the check for empty workloads.
        let path = format!("/{api}/namespaces/{namespace}/{}s", kind.to_lowercase());
        let call = self.call(format_args!("read {workload}"), path);
        let call = call.with("fieldSelector", &format!("metadata.name={name}"));
        let judge = |item: WireWorkload| Some(item.is_fully_ready(kind));
        Ok(self.list(&call, Reading::Consistent, judge).await?.0 == [true])
    }
}

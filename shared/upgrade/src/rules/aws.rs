//! Reads what only the rules for AWS need from the cloud.

use std::collections::{BTreeMap, BTreeSet};

use kops_cloud::Cloud;
use kops_cluster::Connection;
use kops_model::Fault;
use serde_json::Value;

use crate::input::Documents;

/// The value of [`Need::LoadBalancers`](crate::live::Need::LoadBalancers): the names of the
/// cluster's network load balancers that have no security group.
pub(crate) async fn outdated_balancers(connection: &Connection, spec: &Value) -> Result<Vec<String>, Fault> {
    if spec["api"]["loadBalancer"].is_null() && spec["topology"]["bastion"].is_null() {
        return Ok(Vec::new());
    }
    match connection.cloud_clients().await? {
        Cloud::Aws(aws) => aws.nlbs_without_security_group().await,
        _ => Ok(Vec::new()),
    }
}

/// The names of the images that groups give as `ami-…`, by id.
pub(crate) async fn image_names(
    connection: &Connection,
    documents: &Documents,
) -> Result<BTreeMap<String, String>, Fault> {
    let images = documents.groups.iter().filter_map(|group| group["spec"]["image"].as_str());
    let ids: BTreeSet<_> = images.filter(|image| image.starts_with("ami-")).collect();
    if ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    match connection.cloud_clients().await? {
        Cloud::Aws(aws) => aws.image_names(&Vec::from_iter(ids)).await,
        _ => Ok(BTreeMap::new()),
    }
}

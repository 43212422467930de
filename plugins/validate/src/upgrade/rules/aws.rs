//! Reads what only the rules for AWS need from the cloud.

use kops_cloud::Cloud;
use kops_cluster::Connection;
use kops_model::Fault;
use serde_json::Value;

/// The value of [`Need::LoadBalancers`](crate::upgrade::live::Need::LoadBalancers): the names of the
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

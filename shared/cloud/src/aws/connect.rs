//! Finds the region of a cluster on AWS.

use kops_model::Fault;
use kops_provider::aws::{region_of_cluster, region_of_zone};

use super::{Aws, client::Session};
use crate::options::ConnectOptions;

fn region_of_provider_id(id: &str) -> Option<String> {
    id.strip_prefix("aws:///")?.split('/').next().map(region_of_zone)
}

/// The region comes from the spec's subnets, or else the user's settings, or else the Nodes.
async fn find_region(options: &mut ConnectOptions<'_>, session: &Session) -> Result<String, Fault> {
    let stored =
        region_of_cluster(&options.specs.cluster).map_err(|error| options.rejected(error.to_string()))?;
    if let Some(region) = stored.or(session.region().map(str::to_owned)) {
        return Ok(region);
    }
    let provider_ids = options.provider_ids.as_mut().await;
    match provider_ids.iter().find_map(|id| region_of_provider_id(id)) {
        Some(region) => Ok(region),
        None => Err(options.rejected_with_alternative("its AWS region is unknown, so set AWS_REGION")),
    }
}

impl Aws {
    pub(crate) async fn connect(mut options: ConnectOptions<'_>) -> Result<Self, Fault> {
        let session = Session::shared(options.sessions).await?;
        let region = find_region(&mut options, &session).await?;
        tracing::info!("AWS region: {region}");
        Self::for_specs(&session, options.specs, &region).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_s_region_is_that_of_its_zone() {
        assert_eq!(region_of_provider_id("aws:///us-west-2a/i-1").as_deref(), Some("us-west-2"));
        assert_eq!(region_of_provider_id("aws:///us-west-2-lax-1a/i-1").as_deref(), Some("us-west-2"));
        assert_eq!(region_of_provider_id("gce://project/us-west2-a/name"), None);
    }
}

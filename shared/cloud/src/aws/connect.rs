//! Finds the region of a cluster on AWS.

use std::collections::BTreeSet;

use kops_model::Fault;

use super::{Aws, client::Session};
use crate::options::ConnectOptions;

/// `us-west-2` for `us-west-2a`, and for the Local Zone `us-west-2-lax-1a`.
fn region_of_zone(zone: &str) -> &str {
    let number = zone.find(|c: char| c.is_ascii_digit()).unwrap_or(zone.len());
    let end = zone[number..].find(|c: char| !c.is_ascii_digit()).map_or(zone.len(), |at| number + at);
    &zone[..end]
}

fn region_of_provider_id(id: &str) -> Option<&str> {
    id.strip_prefix("aws:///")?.split('/').next().map(region_of_zone)
}

/// The region comes from the spec's subnets, or else the user's settings, or else the Nodes.
async fn find_region(options: &mut ConnectOptions<'_>, session: &Session) -> Result<String, Fault> {
    let zones = options.specs.cluster.spec.subnets.iter().filter_map(|subnet| subnet.zone.as_deref());
    let regions: BTreeSet<_> = zones.filter(|zone| !zone.is_empty()).map(region_of_zone).collect();
    if regions.len() > 1 {
        return Err(
            options.rejected(format!("its subnets span regions: {}", Vec::from_iter(regions).join(", ")))
        );
    }
    if let Some(region) = regions.first().copied().or(session.region()) {
        return Ok(region.to_owned());
    }
    let provider_ids = options.provider_ids.as_mut().await;
    match provider_ids.iter().find_map(|id| region_of_provider_id(id)) {
        Some(region) => Ok(region.to_owned()),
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
        assert_eq!(region_of_provider_id("aws:///us-west-2a/i-1"), Some("us-west-2"));
        assert_eq!(region_of_provider_id("aws:///us-west-2-lax-1a/i-1"), Some("us-west-2"));
        assert_eq!(region_of_provider_id("gce://project/us-west2-a/name"), None);
    }
}

//! What the specs once told about AWS.

use crate::{
    Role,
    spec::{Cluster, InstanceGroup, SpecError},
};

impl Cluster {
    /// The AWS region of its subnets, if any has a zone. Fails if they are in several.
    #[deprecated(note = "this is for the AWS provider to know")]
    pub fn region(&self) -> Result<Option<String>, SpecError> {
        let zones = self.spec.subnets.iter().filter_map(|subnet| subnet.zone.as_deref());
        let mut regions: Vec<_> = zones.filter(|zone| !zone.is_empty()).map(region_of_zone).collect();
        regions.sort();
        regions.dedup();
        match regions.len() {
            0 | 1 => Ok(regions.pop()),
            _ => Err(SpecError::Content(format!("its subnets span regions: {}", regions.join(", ")))),
        }
    }
}

/// The region of an AWS zone: `us-west-2` for `us-west-2a`, and for the Local Zone `us-west-2-lax-1a`.
#[deprecated(note = "this is for the AWS provider to know")]
pub fn region_of_zone(zone: &str) -> String {
    let number = zone.find(|c: char| c.is_ascii_digit()).unwrap_or(zone.len());
    let end = zone[number..].find(|c: char| !c.is_ascii_digit()).map_or(zone.len(), |at| number + at);
    zone[..end].to_owned()
}

impl InstanceGroup {
    /// The name that kOps gives its Auto Scaling group.
    #[deprecated(note = "this is for the AWS provider to know")]
    pub fn pool_name(&self, cluster: &str) -> String {
        match self.spec.role {
            Role::ControlPlane => format!("{}.masters.{cluster}", self.name),
            Role::ApiServer => format!("{}.apiservers.{cluster}", self.name),
            _ => format!("{}.{cluster}", self.name),
        }
    }
}

//! How kOps names things on AWS.

use kops_model::{
    Role,
    spec::{Cluster, SpecError},
};

/// The tag that kOps puts on an instance before it detaches it. The value is the Auto Scaling group's name.
pub const DETACHED_TAG: &str = "kops.k8s.io/detached-from-asg";

/// The name of the Auto Scaling group of the instance group `group`.
pub fn scaling_group_name(group: &str, role: Role, cluster: &str) -> String {
    match role {
        Role::ControlPlane => format!("{group}.masters.{cluster}"),
        Role::ApiServer => format!("{group}.apiservers.{cluster}"),
        _ => format!("{group}.{cluster}"),
    }
}

/// The region of the cluster's subnets, if any has a zone. Fails if they are in several.
pub fn region_of_cluster(cluster: &Cluster) -> Result<Option<String>, SpecError> {
    let zones = cluster.spec.subnets.iter().filter_map(|subnet| subnet.zone.as_deref());
    let regions: std::collections::BTreeSet<_> =
        zones.filter(|zone| !zone.is_empty()).map(region_of_zone).collect();
    let mut regions = Vec::from_iter(regions);
    if regions.len() > 1 {
        return Err(SpecError::Content(format!("its subnets span regions: {}", regions.join(", "))));
    }
    Ok(regions.pop())
}

/// The region of a zone: `us-west-2` for `us-west-2a`, and for the Local Zone `us-west-2-lax-1a`.
pub fn region_of_zone(zone: &str) -> String {
    let number = zone.find(|c: char| c.is_ascii_digit()).unwrap_or(zone.len());
    let end = zone[number..].find(|c: char| !c.is_ascii_digit()).map_or(zone.len(), |at| number + at);
    zone[..end].to_owned()
}

#[cfg(test)]
mod tests {
    use kops_model::spec::Subnet;

    use super::*;

    #[test]
    fn the_region_comes_from_the_zones_which_must_agree() {
        let region = |zones: &[Option<&str>]| {
            let mut cluster = Cluster::named("a.io");
            let subnet = |zone: &Option<&str>| Subnet { name: String::new(), zone: zone.map(Into::into) };
            cluster.spec.subnets = zones.iter().map(subnet).collect();
            region_of_cluster(&cluster)
        };
        let one = region(&[Some("us-west-2a"), Some("us-west-2-lax-1a"), None]);
        assert_eq!(one.unwrap().as_deref(), Some("us-west-2"));
        assert!(region(&[Some("us-west-2a"), Some("eu-west-1a")]).is_err());
        assert_eq!(region(&[]).unwrap(), None);
    }

    #[test]
    fn the_role_is_part_of_the_name_of_a_control_plane_group() {
        assert_eq!(scaling_group_name("cp", Role::ControlPlane, "a.io"), "cp.masters.a.io");
        assert_eq!(scaling_group_name("nodes", Role::Node, "a.io"), "nodes.a.io");
    }
}

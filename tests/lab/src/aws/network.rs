//! EC2's answers about what the simulation does not model: one VPC with one subnet, and the images.

use super::wire::{Answer, Failure, Reply, Xml};
use super::world::{SUBNET, VPC};
use super::{Call, IMAGE_NAME, World};

/// Canonical's account.
const IMAGE_OWNER: &str = "099720109477";

/// The VPC and the subnet belong to the first group's cluster, whatever the filters. Every image exists.
pub fn answer(world: &World, call: &Call) -> Answer {
    let xml = &mut Xml::default();
    let mut owned = |set, fields: &str| {
        xml.items(set, world.groups.values().next(), |x, group| {
            x.raw(fields).items("tagSet", [()], |x, ()| {
                x.text("key", "KubernetesCluster").text("value", &group.cluster)
            })
        });
    };
    match call.action.as_str() {
        "DescribeVpcs" => owned("vpcSet", &format!("<vpcId>{VPC}</vpcId>")),
        "DescribeSubnets" => owned(
            "subnetSet",
            &format!("<subnetId>{SUBNET}</subnetId><availabilityZone>{}a</availabilityZone>", world.region),
        ),
        "DescribeImages" => {
            xml.items("imagesSet", call.list("Filter.1.Value", ""), |x, id| {
                x.text("imageId", id).text("imageOwnerId", IMAGE_OWNER).text("name", IMAGE_NAME)
            });
        }
        "DescribeSecurityGroups" => _ = xml.raw("<securityGroupInfo/>"),
        "DescribeRouteTables" => _ = xml.raw("<routeTableSet/>"),
        "DescribeNetworkInterfaces" => _ = xml.raw("<networkInterfaceSet/>"),
        "DescribeInternetGateways" => _ = xml.raw("<internetGatewaySet/>"),
        "DescribeEgressOnlyInternetGateways" => _ = xml.raw("<egressOnlyInternetGatewaySet/>"),
        "DescribeNatGateways" => _ = xml.raw("<natGatewaySet/>"),
        _ => return Err(Failure::invalid_action(call)),
    }
    Ok(Reply::query(call, xml))
}

//! The fields of EC2's answers that an inventory shows. What is not named here, such as user data, never
//! leaves this crate.

use serde_json::{Map, Value};

use self::Field::{Flag, List, Number, Object, Text};
use crate::aws::client::element::Element;

/// Names are those of AWS' API, with spaces between. On the wire a name starts with a small letter, unless
/// it is given as `Name=wireName`.
pub(super) enum Field {
    Text(&'static str),
    Number(&'static str),
    Flag(&'static str),
    Object(&'static str, Fields),
    List(&'static str, Fields),
}

pub(super) type Fields = &'static [Field];

const TAGS: Field = List("Tags=tagSet", &[Text("Key Value")]);
const GROUP: Fields = &[Text("GroupId GroupName")];
const METADATA: Field =
    Object("MetadataOptions", &[Text("HttpEndpoint HttpTokens"), Number("HttpPutResponseHopLimit")]);
const ATTACHMENTS: Field = List("Attachments=attachmentSet", &[Text("VpcId State")]);
const PERMISSION: Fields = &[
    Text("IpProtocol"),
    Number("FromPort ToPort"),
    List("IpRanges", &[Text("CidrIp")]),
    List("Ipv6Ranges", &[Text("CidrIpv6")]),
    List("PrefixListIds", &[Text("PrefixListId")]),
    List("UserIdGroupPairs=groups", &[Text("GroupId UserId")]),
];

pub(super) const VPC: Fields = &[
    Text("VpcId State CidrBlock DhcpOptionsId OwnerId"),
    Flag("IsDefault"),
    List("CidrBlockAssociationSet", &[Text("CidrBlock")]),
    List("Ipv6CidrBlockAssociationSet", &[Text("Ipv6CidrBlock")]),
    TAGS,
];
pub(super) const SUBNET: Fields = &[
    Text("SubnetId VpcId State AvailabilityZone CidrBlock"),
    Number("AvailableIpAddressCount"),
    Flag("MapPublicIpOnLaunch"),
    List("Ipv6CidrBlockAssociationSet", &[Text("Ipv6CidrBlock")]),
    TAGS,
];
pub(super) const SECURITY_GROUP: Fields = &[
    Text("GroupId GroupName Description=groupDescription VpcId"),
    List("IpPermissions", PERMISSION),
    List("IpPermissionsEgress", PERMISSION),
    TAGS,
];
pub(super) const ROUTE_TABLE: Fields = &[
    Text("RouteTableId VpcId"),
    List("Associations=associationSet", &[Text("SubnetId"), Flag("Main")]),
    List(
        "Routes=routeSet",
        &[
            Text("DestinationCidrBlock DestinationIpv6CidrBlock DestinationPrefixListId State"),
            Text("GatewayId NatGatewayId EgressOnlyInternetGatewayId TransitGatewayId"),
            Text("InstanceId NetworkInterfaceId VpcPeeringConnectionId"),
        ],
    ),
    TAGS,
];
pub(super) const NETWORK_INTERFACE: Fields = &[
    Text("NetworkInterfaceId VpcId SubnetId AvailabilityZone Status Description PrivateIpAddress"),
    List("Groups=groupSet", GROUP),
    List("TagSet", &[Text("Key Value")]),
];
pub(super) const INTERNET_GATEWAY: Fields = &[Text("InternetGatewayId"), ATTACHMENTS, TAGS];
pub(super) const EGRESS_GATEWAY: Fields = &[Text("EgressOnlyInternetGatewayId"), ATTACHMENTS, TAGS];
pub(super) const NAT_GATEWAY: Fields = &[
    Text("NatGatewayId VpcId SubnetId State FailureMessage"),
    List("NatGatewayAddresses=natGatewayAddressSet", &[Text("AllocationId PrivateIp PublicIp")]),
    TAGS,
];
pub(super) const INSTANCE: Fields = &[
    Text("InstanceId InstanceType InstanceLifecycle ImageId Architecture KeyName LaunchTime VpcId SubnetId"),
    Text("PrivateDnsName PrivateIpAddress PublicDnsName=dnsName PublicIpAddress=ipAddress Ipv6Address"),
    Object("State=instanceState", &[Text("Name"), Number("Code")]),
    Object("StateReason", &[Text("Code Message")]),
    Object("Placement", &[Text("AvailabilityZone")]),
    Object("IamInstanceProfile", &[Text("Arn")]),
    List("SecurityGroups=groupSet", GROUP),
    METADATA,
    TAGS,
];
pub(super) const IMAGE: Fields = &[Text("ImageId Name OwnerId=imageOwnerId Architecture CreationDate")];
pub(super) const VOLUME: Fields = &[
    Text("VolumeId VolumeType State=status AvailabilityZone CreateTime"),
    Number("Size Iops Throughput"),
    Flag("Encrypted"),
    List("Attachments=attachmentSet", &[Text("InstanceId Device State=status AttachTime")]),
    TAGS,
];
pub(super) const LAUNCH_TEMPLATE: Fields = &[
    Text("LaunchTemplateId LaunchTemplateName CreateTime"),
    Number("DefaultVersionNumber LatestVersionNumber"),
    TAGS,
];
pub(super) const TEMPLATE_VERSION: Fields = &[
    Text("LaunchTemplateId LaunchTemplateName CreateTime"),
    Number("VersionNumber"),
    Object(
        "LaunchTemplateData",
        &[
            Text("ImageId InstanceType KeyName"),
            Object("IamInstanceProfile", &[Text("Arn Name")]),
            List(
                "BlockDeviceMappings=blockDeviceMappingSet",
                &[
                    Text("DeviceName"),
                    Object("Ebs", &[Text("VolumeType"), Number("VolumeSize"), Flag("Encrypted")]),
                ],
            ),
            METADATA,
        ],
    ),
];

/// The `fields` that `element` has.
pub(super) fn show(element: &Element, fields: Fields) -> Value {
    let mut shown = Map::new();
    for field in fields {
        let (Text(names) | Number(names) | Flag(names) | Object(names, _) | List(names, _)) = field;
        for name in names.split(' ') {
            let (name, wire) = match name.split_once('=') {
                Some((name, wire)) => (name, wire.to_owned()),
                None => (name, name[..1].to_lowercase() + &name[1..]),
            };
            let text = element.text(&wire);
            let value = match field {
                Text(_) => text.map(Value::from),
                Number(_) => text.and_then(|text| text.parse::<i64>().ok()).map(Value::from),
                Flag(_) => text.and_then(|text| text.parse::<bool>().ok()).map(Value::from),
                Object(_, inner) => element.at(&wire).map(|part| show(part, inner)),
                List(_, inner) => Some(element.items(&wire).map(|item| show(item, inner)).collect()),
            };
            shown.extend(value.map(|value| (name.to_owned(), value)));
        }
    }
    Value::Object(shown)
}

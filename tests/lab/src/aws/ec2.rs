//! The EC2 API.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::wire::{Answer, Failure, Paging, Reply, Xml, tag_values};
use super::world::{ACCOUNT, INSTANCE_TYPE, SUBNET, VPC};
use super::{Call, EndedBy, Instance, State, Tags, World};

const PAGING: Paging =
    Paging { token: "NextToken", size: "MaxResults", default: usize::MAX, least: 5, most: 1000 };
const MAX_FILTER_VALUES: usize = 200;
/// The interfaces of a bulky instance, and the addresses of each: the limits of a 4xlarge type, half used.
const BULK: (u8, u8) = (4, 30);

/// What real records carry besides, so that benchmarks parse a realistic amount.
const USUAL_FIELDS: &str = "<imageId>ami-0c1f2e3d4a5b69788</imageId><dnsName/><reason/>\
    <amiLaunchIndex>0</amiLaunchIndex><productCodes/><monitoring><state>disabled</state></monitoring>\
    <sourceDestCheck>true</sourceDestCheck><architecture>x86_64</architecture>\
    <rootDeviceType>ebs</rootDeviceType><rootDeviceName>/dev/sda1</rootDeviceName>\
    <blockDeviceMapping><item><deviceName>/dev/sda1</deviceName><ebs>\
    <volumeId>vol-0123456789abcdef0</volumeId><status>attached</status>\
    <attachTime>2024-01-01T00:00:00.000Z</attachTime><deleteOnTermination>true</deleteOnTermination>\
    </ebs></item></blockDeviceMapping><virtualizationType>hvm</virtualizationType>\
    <clientToken>3f1c9a52-7be0-4d6e-a1b4-5c8d2e9f0a37</clientToken><hypervisor>xen</hypervisor>\
    <iamInstanceProfile><arn>arn:aws:iam::123456789012:instance-profile/nodes</arn>\
    <id>AIPAEXAMPLEPROFILE001</id></iamInstanceProfile><ebsOptimized>false</ebsOptimized>\
    <enaSupport>true</enaSupport><cpuOptions><coreCount>1</coreCount><threadsPerCore>2</threadsPerCore>\
    </cpuOptions><capacityReservationSpecification>\
    <capacityReservationPreference>open</capacityReservationPreference></capacityReservationSpecification>\
    <hibernationOptions><configured>false</configured></hibernationOptions>\
    <enclaveOptions><enabled>false</enabled></enclaveOptions><metadataOptions><state>applied</state>\
    <httpTokens>required</httpTokens><httpPutResponseHopLimit>1</httpPutResponseHopLimit>\
    <httpEndpoint>enabled</httpEndpoint><httpProtocolIpv6>disabled</httpProtocolIpv6>\
    <instanceMetadataTags>disabled</instanceMetadataTags></metadataOptions>\
    <maintenanceOptions><autoRecovery>default</autoRecovery></maintenanceOptions>\
    <platformDetails>Linux/UNIX</platformDetails><usageOperation>RunInstances</usageOperation>\
    <privateDnsNameOptions><hostnameType>resource-name</hostnameType>\
    <enableResourceNameDnsARecord>true</enableResourceNameDnsARecord></privateDnsNameOptions>";
const SECURITY_GROUPS: &str =
    "<groupSet><item><groupId>sg-0a9b8c7d6e5f40312</groupId><groupName>nodes</groupName></item></groupSet>";
const USUAL_INTERFACE_FIELDS: &str = "<networkInterfaceId>eni-0123456789abcdef0</networkInterfaceId>\
    <description/><status>in-use</status><macAddress>02:00:00:00:00:01</macAddress>\
    <sourceDestCheck>true</sourceDestCheck><interfaceType>interface</interfaceType><ipv6AddressesSet/>\
    <attachment><attachmentId>eni-attach-0123456789abcdef0</attachmentId><deviceIndex>0</deviceIndex>\
    <status>attached</status><attachTime>2024-01-01T00:00:00.000Z</attachTime>\
    <deleteOnTermination>true</deleteOnTermination><networkCardIndex>0</networkCardIndex></attachment>";

type Outcome = Result<(), Failure>;

pub fn answer(world: &mut World, call: &Call) -> Answer {
    let action: fn(&mut World, &Call, &mut Xml) -> Outcome = match call.action.as_str() {
        "DescribeInstances" => describe_instances,
        "DescribeInstanceAttribute" => describe_attribute,
        "DescribeLaunchTemplates" => describe_templates,
        "DescribeLaunchTemplateVersions" => describe_template_version,
        "DescribeVolumes" => describe_volumes,
        "DescribeRegions" => describe_regions,
        "DescribeAvailabilityZones" => describe_zones,
        "GetConsoleOutput" => console_output,
        "CreateTags" | "DeleteTags" => change_tags,
        "TerminateInstances" => terminate,
        _ => return super::network::answer(world, call),
    };
    if call.is_dry_run() {
        return Err(Failure::new(
            412,
            "DryRunOperation",
            "Request would have succeeded, but DryRun flag is set.",
        ));
    }
    let mut xml = Xml::default();
    action(world, call, &mut xml)?;
    Ok(Reply::query(call, &xml))
}

/// Keeps what passes the call's filters. `field` gives a named filter's value, or `None` if it is unknown.
fn select<'a, T: Copy>(
    call: &Call,
    items: impl Iterator<Item = T>,
    tags: impl Fn(T) -> &'a Tags,
    field: impl Fn(T, &str) -> Option<&'a str>,
) -> Result<Vec<T>, Failure> {
    let filters = call.filters("Filter", "Value");
    if filters.iter().map(|(_, values)| values.len()).sum::<usize>() > MAX_FILTER_VALUES {
        let message =
            format!("The maximum number of filter values specified on a single call is {MAX_FILTER_VALUES}");
        return Err(Failure::new(400, "FilterLimitExceeded", message));
    }
    let mut kept = Vec::new();
    for item in items {
        let mut passes = true;
        for (name, wanted) in &filters {
            let values = tag_values(tags(item), name).or_else(|| Some(vec![field(item, name)?]));
            let values =
                values.ok_or_else(|| Failure::invalid(call, format!("The filter '{name}' is invalid")))?;
            passes &= values.iter().any(|value| wanted.iter().any(|pattern| is_match(pattern, value)));
        }
        kept.extend(passes.then_some(item));
    }
    Ok(kept)
}

/// Whether `value` fits `pattern`, in which `*` stands for anything.
fn is_match(pattern: &str, value: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == value };
    let Some(rest) = value.strip_prefix(head) else { return false };
    (0..=rest.len()).filter_map(|n| rest.get(n..)).any(|rest| is_match(tail, rest))
}

fn require_instances(world: &World, ids: &[&str]) -> Outcome {
    match ids.iter().find(|id| !world.instances.contains_key(**id)) {
        Some(id) => Err(Failure::new(
            400,
            "InvalidInstanceID.NotFound",
            format!("The instance ID '{id}' does not exist"),
        )),
        None => Ok(()),
    }
}

fn describe_instances(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let ids = call.list("InstanceId", "");
    require_instances(world, &ids)?;
    if !ids.is_empty() && !call.param("MaxResults").is_empty() {
        let message = "The parameter instancesSet cannot be used with the parameter maxResults";
        return Err(Failure::new(400, "InvalidParameterCombination", message));
    }
    let named = world.instances.values().filter(|i| ids.is_empty() || ids.contains(&i.id.as_str()));
    let mut named: Vec<_> = named.collect();
    // EC2 cuts a page before it filters, so a page may be short or empty and still have a successor.
    // Instances that are asked for by id are looked up instead.
    let filters = call.filters("Filter", "Value");
    if let Some((_, wanted)) = filters.iter().find(|(name, _)| *name == "instance-id") {
        named.retain(|i| wanted.iter().any(|pattern| is_match(pattern, &i.id)));
    }
    let (named, next) = PAGING.cut(world, call, named, |i| i.id.clone())?;
    let page = select(
        call,
        named.into_iter(),
        |i| &i.tags,
        |i, name| match name {
            "instance-id" => Some(&i.id),
            "instance-state-name" => Some(i.state.as_str()),
            "availability-zone" => Some(&i.zone),
            "vpc-id" => Some(if i.state == State::Terminated { "" } else { VPC }),
            _ => None,
        },
    )?;
    xml.items("reservationSet", page, |x, i| {
        x.text("reservationId", i.id.replacen('i', "r", 1)).text("ownerId", ACCOUNT).raw("<groupSet/>").items(
            "instancesSet",
            [i],
            |x, i| write_instance(x, world, i),
        )
    });
    xml.maybe("nextToken", next);
    Ok(())
}

fn describe_attribute(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let (id, attribute) = (call.param("InstanceId"), call.param("Attribute"));
    require_instances(world, &[id])?;
    let value = match attribute {
        "disableApiTermination" => world.instances[id].disable_api_termination,
        "disableApiStop" => false,
        _ => {
            return Err(Failure::invalid(
                call,
                format!("Value ({attribute}) for parameter attribute is invalid."),
            ));
        }
    };
    xml.text("instanceId", id).wrap(attribute, "value", value);
    Ok(())
}

fn write_instance<'x>(x: &'x mut Xml, world: &World, i: &Instance) -> &'x mut Xml {
    let region = world.region.as_str();
    x.text("instanceId", &i.id)
        .text("instanceType", INSTANCE_TYPE)
        .text("launchTime", world.timestamp(i.launched));
    write_state(x, "instanceState", i.state);
    x.node("placement", |x| _ = x.text("availabilityZone", &i.zone).text("tenancy", "default"));
    write_tags(x, &i.tags).raw(USUAL_FIELDS);
    if i.state == State::Terminated {
        return x.text("privateDnsName", "");
    }
    let domain = match region {
        "us-east-1" => "ec2.internal".into(),
        _ => format!("{region}.compute.internal"),
    };
    let dns_name = format!("{}.{domain}", i.id);
    let address =
        |x: &mut Xml| _ = x.text("privateIpAddress", i.private_ip).text("privateDnsName", &dns_name);
    address(x.text("subnetId", SUBNET).text("vpcId", VPC).raw(SECURITY_GROUPS));
    let (interfaces, addresses) = if world.bulky_instances { BULK } else { (1, 1) };
    let address_of = |x: &mut Xml, interface: u8, n: u8| {
        if (interface, n) == (0, 0) {
            return address(x);
        }
        let [_, _, high, low] = i.private_ip.octets();
        let ip = Ipv4Addr::new(127, 100 + interface * addresses + n, high, low);
        let name = format!("ip-{}.{domain}", ip.to_string().replace('.', "-"));
        x.text("privateIpAddress", ip).text("privateDnsName", name);
    };
    // EC2 lists interfaces in no particular order, so the primary one need not be first.
    x.items("networkInterfaceSet", (0..interfaces).rev(), |x, interface| {
        address_of(x.text("subnetId", SUBNET).text("vpcId", VPC).raw(SECURITY_GROUPS), interface, 0);
        x.raw(&USUAL_INTERFACE_FIELDS.replace("<deviceIndex>0", &format!("<deviceIndex>{interface}")));
        x.items("privateIpAddressesSet", 0..addresses, |x, n| {
            address_of(x, interface, n);
            x.text("primary", n == 0)
        })
    })
}

fn write_state<'x>(x: &'x mut Xml, element: &str, state: State) -> &'x mut Xml {
    let code = match state {
        State::Pending => 0,
        State::Running => 16,
        State::ShuttingDown => 32,
        State::Terminated => 48,
        State::Stopped => 80,
    };
    x.node(element, |x| _ = x.text("code", code).text("name", state.as_str()))
}

fn write_tags<'x>(x: &'x mut Xml, tags: &Tags) -> &'x mut Xml {
    x.items("tagSet", tags, |x, (key, value)| x.text("key", key).text("value", value))
}

fn describe_templates(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let (ids, names) = (call.list("LaunchTemplateId", ""), call.list("LaunchTemplateName", ""));
    if let Some(id) = ids.iter().find(|id| !world.templates.values().any(|template| template.id == **id)) {
        let message = format!("The specified launch template, with template ID {id}, does not exist.");
        return Err(Failure::new(400, "InvalidLaunchTemplateId.NotFound", message));
    }
    if names.iter().any(|name| !world.templates.contains_key(*name)) {
        let message = "At least one of the launch templates specified in the request does not exist.";
        return Err(Failure::new(400, "InvalidLaunchTemplateName.NotFoundException", message));
    }
    let named = world.templates.iter().filter(|(name, template)| {
        (ids.is_empty() || ids.contains(&template.id.as_str()))
            && (names.is_empty() || names.contains(&name.as_str()))
    });
    let found =
        select(call, named, |(_, t)| &t.tags, |(name, _), f| (f == "launch-template-name").then_some(name))?;
    let paging = Paging { default: 200, least: 1, most: 200, ..PAGING };
    let (page, next) = paging.cut(world, call, found, |(name, _)| name.to_string())?;
    xml.items("launchTemplates", page, |x, (name, template)| {
        write_tags(x, &template.tags)
            .text("launchTemplateId", &template.id)
            .text("launchTemplateName", name)
            .text("createTime", "2024-01-01T00:00:00.000Z")
            .text("defaultVersionNumber", template.default)
            .text("latestVersionNumber", template.latest)
    });
    xml.maybe("nextToken", next);
    Ok(())
}

fn describe_template_version(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let id = call.param("LaunchTemplateId");
    let Some((name, template)) = world.templates.iter().find(|(_, template)| template.id == id) else {
        let message = format!("The specified launch template, with template ID {id}, does not exist.");
        return Err(Failure::new(400, "InvalidLaunchTemplateId.NotFound", message));
    };
    let mut numbers = Vec::new();
    for version in call.list("LaunchTemplateVersion", "") {
        let number = match version {
            "$Latest" => Some(template.latest),
            "$Default" => Some(template.default),
            number => number.parse().ok().filter(|number| (1..=template.latest).contains(number)),
        };
        let message = format!("Could not find launch template version {version} for template {id}.");
        numbers.push(number.ok_or(Failure::new(400, "InvalidLaunchTemplateId.VersionNotFound", message))?);
    }
    xml.items("launchTemplateVersionSet", numbers, |x, number| {
        let data = world.template_data(name, number);
        x.text("launchTemplateId", id).text("versionNumber", number).node("launchTemplateData", |x| {
            x.text("imageId", &data.image).text("instanceType", &data.instance_type);
            x.items("blockDeviceMappingSet", [data.disk_size], |x, size| {
                x.text("deviceName", "/dev/sda1").wrap("ebs", "volumeSize", size)
            });
            x.text("userData", BASE64.encode(data.user_data.as_ref().unwrap_or(&template.user_data)));
        })
    });
    Ok(())
}

fn describe_volumes(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let ids = call.list("VolumeId", "");
    if let Some(id) = ids.iter().find(|id| !world.volumes.contains_key(**id)) {
        return Err(Failure::new(
            400,
            "InvalidVolume.NotFound",
            format!("The volume '{id}' does not exist."),
        ));
    }
    let status = |holder: &Option<String>| if holder.is_some() { "in-use" } else { "available" };
    let named = world.volumes.iter().filter(|(id, _)| ids.is_empty() || ids.contains(&id.as_str()));
    let found = select(
        call,
        named,
        |(_, volume)| &volume.tags,
        |(id, volume), name| match name {
            "volume-id" => Some(id),
            "status" => Some(status(&volume.attached_to)),
            "attachment.instance-id" => Some(volume.attached_to.as_deref().unwrap_or_default()),
            _ => None,
        },
    )?;
    let (page, next) = PAGING.cut(world, call, found, |(id, _)| id.to_string())?;
    xml.items("volumeSet", page, |x, (id, volume)| {
        write_tags(x, &volume.tags)
            .text("volumeId", id)
            .raw("<size>20</size><volumeType>gp3</volumeType><encrypted>true</encrypted>")
            .text("createTime", "2024-01-01T00:00:00.000Z")
            .maybe("availabilityZone", world.groups.get(&volume.asg).map(|group| &group.zone))
            .text("status", status(&volume.attached_to))
            .items("attachmentSet", &volume.attached_to, |x, holder| {
                x.text("volumeId", id)
                    .text("instanceId", holder)
                    .text("device", "/dev/xvdu")
                    .text("status", "attached")
            })
    });
    xml.maybe("nextToken", next);
    Ok(())
}

fn describe_regions(world: &mut World, _: &Call, xml: &mut Xml) -> Outcome {
    let mut regions = BTreeSet::from(["us-east-1", &world.region]);
    regions.extend(world.buckets.values().map(|bucket| bucket.region.as_str()));
    xml.items("regionInfo", regions, |x, region| {
        x.text("regionName", region).text("optInStatus", "opt-in-not-required")
    });
    Ok(())
}

fn describe_zones(world: &mut World, _: &Call, xml: &mut Xml) -> Outcome {
    let mut zones = BTreeSet::from(["a", "b", "c"].map(|letter| format!("{}{letter}", world.region)));
    zones.extend(world.groups.values().map(|group| group.zone.clone()));
    xml.items("availabilityZoneInfo", zones, |x, zone| {
        x.text("zoneName", zone)
            .text("zoneState", "available")
            .text("zoneType", "availability-zone")
            .text("regionName", &world.region)
    });
    Ok(())
}

fn console_output(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let id = call.param("InstanceId");
    require_instances(world, &[id])?;
    let console = &world.instances[id].console;
    xml.text("instanceId", id)
        .text("timestamp", world.timestamp(SystemTime::now()))
        .maybe("output", (!console.is_empty()).then(|| BASE64.encode(console)));
    Ok(())
}

fn change_tags(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let ids = call.list("ResourceId", "");
    require_instances(world, &ids)?;
    for id in ids {
        let tags = &mut world.instance(id).tags;
        for (key, n) in call.list("Tag", ".Key").into_iter().zip(1..) {
            let value = call.params.get(&format!("Tag.{n}.Value"));
            if call.action == "CreateTags" {
                tags.insert(key.into(), value.cloned().unwrap_or_default());
            } else if value.is_none() || value == tags.get(key) {
                tags.remove(key);
            }
        }
    }
    xml.text("return", true);
    Ok(())
}

fn terminate(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let ids = call.list("InstanceId", "");
    if ids.is_empty() {
        return Err(Failure::new(400, "InvalidParameterCombination", "No instances specified"));
    }
    require_instances(world, &ids)?;
    if let Some(id) = ids.iter().find(|id| world.instances[**id].disable_api_termination) {
        let advice = "Modify its 'disableApiTermination' instance attribute and try again.";
        let message = format!("The instance '{id}' may not be terminated. {advice}");
        return Err(Failure::new(400, "OperationNotPermitted", message));
    }
    let changes = ids.into_iter().map(|id| {
        let before = world.instance(id).state;
        world.instance(id).terminate_calls += 1;
        world.terminate(id, EndedBy::Ec2Call);
        (id, before, world.instance(id).state)
    });
    xml.items("instancesSet", changes, |x, (id, before, after)| {
        write_state(x.text("instanceId", id), "previousState", before);
        write_state(x, "currentState", after)
    });
    Ok(())
}

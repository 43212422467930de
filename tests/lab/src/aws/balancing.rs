//! The two Elastic Load Balancing APIs, which differ on the wire only by their `Version` parameter.

use super::resources::{PORT, split_target, target_key};
use super::wire::{Answer, CLASSIC_VERSION, Failure, Paging, Reply, Xml};
use super::world::VPC;
use super::{Balancer, BalancerKind, Call, Tags, TargetState, World};

const PAGING: Paging = Paging { token: "Marker", size: "PageSize", default: 400, least: 1, most: 400 };
const MAX_TAGGED: usize = 20;

type Outcome = Result<(), Failure>;

pub fn answer(world: &mut World, call: &Call) -> Answer {
    let xml = &mut Xml::default();
    let kind = match call.param("Version") {
        CLASSIC_VERSION => BalancerKind::Classic,
        _ => BalancerKind::TargetGroup,
    };
    match (kind, call.action.as_str()) {
        (_, "DescribeTags") => describe_tags(world, call, kind, xml),
        (BalancerKind::TargetGroup, "DescribeLoadBalancers") => describe_network(world, call, xml),
        (BalancerKind::TargetGroup, "DescribeTargetGroups") => describe_target_groups(world, call, xml),
        (BalancerKind::TargetGroup, "DescribeTargetHealth") => describe_target_health(world, call, xml),
        (BalancerKind::TargetGroup, "RegisterTargets" | "DeregisterTargets") => change_targets(world, call),
        (BalancerKind::Classic, "DescribeLoadBalancers") => describe_classic(world, call, xml),
        (BalancerKind::Classic, "DescribeInstanceHealth") => describe_instance_health(world, call, xml),
        (
            BalancerKind::Classic,
            "RegisterInstancesWithLoadBalancer" | "DeregisterInstancesFromLoadBalancer",
        ) => change_instances(world, call, xml),
        _ => Err(Failure::invalid_action(call)),
    }?;
    Ok(Reply::query(call, xml))
}

fn find<'a>(world: &'a World, kind: BalancerKind, key: &str) -> Result<&'a Balancer, Failure> {
    world.balancers.get(key).filter(|balancer| balancer.kind == kind).ok_or_else(|| match kind {
        BalancerKind::Classic => no_balancer(key),
        BalancerKind::TargetGroup => {
            Failure::new(400, "TargetGroupNotFound", format!("Target groups '{key}' not found"))
        }
    })
}

fn no_balancer(key: &str) -> Failure {
    Failure::new(400, "LoadBalancerNotFound", format!("Load balancer '{key}' not found"))
}

fn describe_tags(world: &World, call: &Call, kind: BalancerKind, xml: &mut Xml) -> Outcome {
    let element = if kind == BalancerKind::Classic { "LoadBalancerName" } else { "ResourceArn" };
    let keys = call.list(&format!("{element}s.member"), "");
    if !(1..=MAX_TAGGED).contains(&keys.len()) {
        return Err(Failure::invalid(call, format!("Between 1 and {MAX_TAGGED} resources must be given")));
    }
    let tags_of = |key| match world.api_balancers.get(key) {
        Some(balancer) => Ok((key, &balancer.tags)),
        None => Ok((key, &find(world, kind, key)?.tags)),
    };
    let tagged: Vec<(&str, &Tags)> = keys.into_iter().map(tags_of).collect::<Result<_, Failure>>()?;
    xml.members("TagDescriptions", tagged, |x, (key, tags)| {
        x.text(element, key).members("Tags", tags, |x, (key, value)| x.text("Key", key).text("Value", value))
    });
    Ok(())
}

fn describe_network(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let wanted = [call.list("LoadBalancerArns.member", ""), call.list("Names.member", "")].concat();
    let all = world.api_balancers.iter();
    if let Some(key) = wanted.iter().find(|key| !all.clone().any(|(arn, b)| arn == *key || b.name == **key)) {
        return Err(no_balancer(key));
    }
    let found =
        all.filter(|(arn, b)| wanted.is_empty() || wanted.iter().any(|key| key == arn || b.name == *key));
    let (page, next) = PAGING.cut(world, call, found, |(arn, _)| arn.to_string())?;
    xml.members("LoadBalancers", page, |x, (arn, balancer)| {
        x.text("LoadBalancerArn", arn)
            .text("LoadBalancerName", &balancer.name)
            .text("DNSName", &balancer.dns_name)
            .text("Scheme", "internet-facing")
            .text("Type", "network")
            .text("IpAddressType", "ipv4")
            .text("VpcId", VPC)
            .wrap("State", "Code", "active")
    });
    xml.maybe("NextMarker", next);
    Ok(())
}

fn describe_target_groups(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let found = world.balancers.iter().filter(|(_, balancer)| balancer.kind == BalancerKind::TargetGroup);
    let (page, next) = PAGING.cut(world, call, found, |(arn, _)| arn.to_string())?;
    xml.members("TargetGroups", page, |x, (arn, _)| x.text("TargetGroupArn", arn).text("Port", PORT));
    xml.maybe("NextMarker", next);
    Ok(())
}

/// The state of each target asked about, or of all if none was. `None` means not registered.
fn health<'a>(balancer: &'a Balancer, mut ids: Vec<&'a str>) -> Vec<(&'a str, Option<TargetState>)> {
    if ids.is_empty() {
        ids.extend(balancer.targets.keys().map(String::as_str));
    }
    ids.into_iter().map(|id| (id, balancer.targets.get(id).map(|target| target.state))).collect()
}

fn describe_target_health(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let (arn, named) = (call.param("TargetGroupArn"), named_targets(call));
    let targets =
        health(find(world, BalancerKind::TargetGroup, arn)?, named.iter().map(String::as_str).collect());
    xml.members("TargetHealthDescriptions", targets, |x, (key, state)| {
        let (id, port) = split_target(key);
        let unhealthy =
            world.raw_target_states.get(&(arn.into(), key.into())).map_or("unhealthy", String::as_str);
        let (state, reason) = match state {
            Some(TargetState::Initial) => ("initial", Some("Elb.InitialHealthChecking")),
            Some(TargetState::Healthy) => ("healthy", None),
            Some(TargetState::Unhealthy) => (unhealthy, Some("Target.FailedHealthChecks")),
            Some(TargetState::Draining) => ("draining", Some("Target.DeregistrationInProgress")),
            Some(TargetState::Unused) => ("unused", Some("Target.InvalidState")),
            None => ("unused", Some("Target.NotRegistered")),
        };
        x.node("Target", |x| _ = x.text("Id", id).text("Port", port))
            .text("HealthCheckPort", port)
            .node("TargetHealth", |x| _ = x.text("State", state).maybe("Reason", reason))
    });
    Ok(())
}

/// A target that is named without a port is the one on the target group's own.
fn named_targets(call: &Call) -> Vec<String> {
    let port = |n| call.param(&format!("Targets.member.{n}.Port")).parse().unwrap_or(PORT);
    call.list("Targets.member", ".Id").into_iter().zip(1..).map(|(id, n)| target_key(id, port(n))).collect()
}

fn change_targets(world: &mut World, call: &Call) -> Outcome {
    let (arn, ids) = (call.param("TargetGroupArn"), call.list("Targets.member", ".Id"));
    find(world, BalancerKind::TargetGroup, arn)?;
    if call.action == "DeregisterTargets" {
        named_targets(call).iter().for_each(|target| world.deregister(arn, target));
    } else if let Some(id) = ids.iter().find(|id| !world.instances.get(**id).is_some_and(|i| i.is_running()))
    {
        let message =
            format!("The following targets are not in a running state and cannot be registered: '{id}'");
        return Err(Failure::new(400, "InvalidTarget", message));
    } else {
        named_targets(call).iter().for_each(|target| world.register(arn, target));
    }
    Ok(())
}

fn describe_classic(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let names = call.list("LoadBalancerNames.member", "");
    names.iter().try_for_each(|name| find(world, BalancerKind::Classic, name).map(drop))?;
    let found = world.balancers.iter().filter(|(name, balancer)| {
        balancer.kind == BalancerKind::Classic && (names.is_empty() || names.contains(&name.as_str()))
    });
    let (page, next) = PAGING.cut(world, call, found, |(name, _)| name.to_string())?;
    xml.members("LoadBalancerDescriptions", page, |x, (name, balancer)| {
        write_registered(x, balancer)
            .text("LoadBalancerName", name)
            .text("DNSName", format_args!("{name}.elb.invalid"))
            .text("Scheme", "internet-facing")
            .text("VPCId", VPC)
    });
    xml.maybe("NextMarker", next);
    Ok(())
}

fn write_registered<'x>(x: &'x mut Xml, balancer: &Balancer) -> &'x mut Xml {
    let registered = balancer.targets.iter().filter(|(_, target)| target.state != TargetState::Draining);
    x.members("Instances", registered, |x, (id, _)| x.text("InstanceId", id))
}

fn classic_instances<'a>(world: &World, call: &'a Call) -> Result<Vec<&'a str>, Failure> {
    let ids = call.list("Instances.member", ".InstanceId");
    match ids.iter().find(|id| !world.instances.contains_key(**id)) {
        Some(id) => Err(Failure::new(400, "InvalidInstance", format!("Could not find EC2 instance {id}."))),
        None => Ok(ids),
    }
}

fn describe_instance_health(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let balancer = find(world, BalancerKind::Classic, call.param("LoadBalancerName"))?;
    xml.members("InstanceStates", health(balancer, classic_instances(world, call)?), |x, (id, state)| {
        let out = "OutOfService";
        let (state, reason, description) = match state {
            Some(TargetState::Healthy) => ("InService", "N/A", "N/A"),
            Some(TargetState::Draining) => {
                ("InService", "N/A", "Instance deregistration currently in progress.")
            }
            Some(TargetState::Initial) => (out, "ELB", "Instance registration is still in progress."),
            Some(TargetState::Unhealthy) => (out, "Instance", "Instance has failed its health checks."),
            Some(TargetState::Unused) => (out, "Instance", "Instance is in terminated state."),
            None => (out, "N/A", "Instance is not currently registered with the LoadBalancer."),
        };
        x.text("InstanceId", id)
            .text("State", state)
            .text("ReasonCode", reason)
            .text("Description", description)
    });
    Ok(())
}

fn change_instances(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let name = call.param("LoadBalancerName");
    find(world, BalancerKind::Classic, name)?;
    let change = if call.action.starts_with("Register") { World::register } else { World::deregister };
    classic_instances(world, call)?.into_iter().for_each(|id| change(world, name, id));
    write_registered(xml, world.balancer(name));
    Ok(())
}

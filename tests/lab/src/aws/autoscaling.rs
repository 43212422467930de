//! The Auto Scaling API.

use std::collections::BTreeMap;
use std::time::Duration;

use super::wire::{Answer, Failure, Paging, Reply, Xml, tag_values};
use super::world::{ACCOUNT, INSTANCE_TYPE, SUBNET};
use super::{Activity, Call, EndedBy, Group, Instance, Launch, Version, World};

const PAGING: Paging = Paging { token: "NextToken", size: "MaxRecords", default: 50, least: 1, most: 100 };
const MAX_IDS: usize = 20;

type Outcome = Result<(), Failure>;

pub fn answer(world: &mut World, call: &Call) -> Answer {
    let xml = &mut Xml::default();
    match call.action.as_str() {
        "DescribeAutoScalingGroups" => describe_groups(world, call, xml),
        "DescribeTags" => describe_tags(world, call, xml),
        "DescribeWarmPool" => describe_warm_pool(world, call, xml),
        "DescribeScalingActivities" => describe_activities(world, call, xml),
        "DescribeInstanceRefreshes" => describe_refreshes(world, call, xml),
        "DescribeLifecycleHooks" => describe_hooks(world, call, xml),
        "DetachInstances" => detach(world, call, xml),
        "AttachInstances" => attach(world, call),
        "TerminateInstanceInAutoScalingGroup" => terminate(world, call, xml),
        "SetDesiredCapacity" => set_desired(world, call),
        _ => Err(Failure::invalid_action(call)),
    }?;
    Ok(Reply::query(call, xml))
}

fn describe_groups(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let names = call.list("AutoScalingGroupNames.member", "");
    let most = call.param("MaxRecords").parse().unwrap_or(PAGING.default);
    if names.len() > most {
        return Err(Failure::invalid(call, "The number of group names that may be passed in is limited"));
    }
    let filters = call.filters("Filters.member", "Values.member");
    if let Some((name, _)) = filters.iter().find(|(name, _)| tag_values(&BTreeMap::new(), name).is_none()) {
        return Err(Failure::invalid(call, format!("Filter type {name} is not valid")));
    }
    let groups = world.groups.values().filter(|group| {
        (names.is_empty() || names.contains(&group.name.as_str()))
            && filters.iter().all(|(name, wanted)| {
                tag_values(&group.tags, name).into_iter().flatten().any(|value| wanted.contains(&value))
            })
    });
    let (page, next) = PAGING.cut(world, call, groups, |group| group.name.clone())?;
    let mut listed: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for instance in world.instances.values() {
        if let Some((asg, lifecycle)) = listing(world, instance) {
            listed.entry(asg).or_default().push((instance, lifecycle));
        }
    }
    xml.members("AutoScalingGroups", page, |x, group| {
        let instances = listed.get(group.name.as_str()).into_iter().flatten();
        write_group(x, world, group).members("Instances", instances, |x, (i, lifecycle)| {
            write_instance(x, world, group, i, lifecycle)
        })
    });
    xml.maybe("NextToken", next);
    Ok(())
}

/// The group that lists an instance, and the state it shows, which may lag behind the truth.
fn listing<'a>(world: &World, instance: &'a Instance) -> Option<(&'a str, &'a str)> {
    match &instance.stale {
        Some((asg, until)) if world.now < *until => Some((asg, "InService")),
        _ if instance.is_warm() || instance.lifecycle == "Terminated" => None,
        _ => Some((instance.asg.as_ref()?, &instance.lifecycle)),
    }
}

fn write_group<'x>(x: &'x mut Xml, world: &World, group: &Group) -> &'x mut Xml {
    let (name, region) = (&group.name, &world.region);
    let uuid = "930d940e-891e-4781-a11a-7b0acd480f03";
    let arn =
        format!("arn:aws:autoscaling:{region}:{ACCOUNT}:autoScalingGroup:{uuid}:autoScalingGroupName/{name}");
    let template = |x: &mut Xml, element, version: &Version| {
        let version = match version {
            Version::Latest => "$Latest".into(),
            Version::Default => "$Default".into(),
            Version::Number(number) => number.to_string(),
        };
        write_template(x, element, world, group, &version);
    };
    match &group.launch {
        Launch::Configuration(name) => _ = x.text("LaunchConfigurationName", name),
        Launch::Template(version) => template(x, "LaunchTemplate", version),
        Launch::Mixed(version) => {
            x.node("MixedInstancesPolicy", |x| {
                x.node("LaunchTemplate", |x| {
                    template(x, "LaunchTemplateSpecification", version);
                    x.members("Overrides", [INSTANCE_TYPE, "t3a.medium"], |x, t| {
                        x.text("InstanceType", t).maybe("WeightedCapacity", world.weights.get(name))
                    });
                });
            });
        }
    }
    write_warm_pool(x, group)
        .maybe("WarmPoolSize", (group.warm_size > 0).then_some(group.warm_size))
        .text("AutoScalingGroupName", name)
        .text("AutoScalingGroupARN", arn)
        .text("MinSize", group.min)
        .text("MaxSize", group.max)
        .text("DesiredCapacity", group.desired)
        .text("DefaultCooldown", 300)
        .text("HealthCheckType", "EC2")
        .text("HealthCheckGracePeriod", 0)
        .text("CreatedTime", "2024-01-01T00:00:00.000Z")
        .text("VPCZoneIdentifier", SUBNET)
        .text("NewInstancesProtectedFromScaleIn", false)
        .maybe("Status", group.status.as_ref())
        .strings("AvailabilityZones", [&group.zone])
        .strings("LoadBalancerNames", &group.classic)
        .strings("TargetGroupARNs", &group.target_groups)
        .strings("TerminationPolicies", ["Default"])
        .members("SuspendedProcesses", &group.suspended, |x, process| {
            x.text("ProcessName", process).text("SuspensionReason", "User suspended")
        })
        .members("Tags", &group.tags, |x, (key, value)| write_tag(x, name, key, value))
}

fn write_template(x: &mut Xml, element: &str, world: &World, group: &Group, version: &str) {
    x.node(element, |x| {
        x.maybe("LaunchTemplateId", world.templates.get(&group.name).map(|template| &template.id))
            .text("LaunchTemplateName", &group.name)
            .text("Version", version);
    });
}

fn write_warm_pool<'x>(x: &'x mut Xml, group: &Group) -> &'x mut Xml {
    let size = (group.warm_size > 0).then_some(group.warm_size);
    x.each("WarmPoolConfiguration", size, |x, size| x.text("MinSize", size).text("PoolState", "Stopped"))
}

fn write_instance<'x>(
    x: &'x mut Xml,
    world: &World,
    group: &Group,
    i: &Instance,
    state: &str,
) -> &'x mut Xml {
    match &i.launch_configuration {
        Some(name) => _ = x.text("LaunchConfigurationName", name),
        None => write_template(x, "LaunchTemplate", world, group, &i.template_version.to_string()),
    }
    let is_unhealthy = i.is_gone() && state.starts_with("Terminating");
    x.text("InstanceId", &i.id)
        .text("InstanceType", INSTANCE_TYPE)
        .text("AvailabilityZone", &i.zone)
        .text("LifecycleState", state)
        .text("HealthStatus", if is_unhealthy { "Unhealthy" } else { "Healthy" })
        .maybe("WeightedCapacity", i.weight)
        .text("ProtectedFromScaleIn", i.protected)
}

fn write_tag<'x>(x: &'x mut Xml, asg: &str, key: &str, value: &str) -> &'x mut Xml {
    x.text("ResourceId", asg)
        .text("ResourceType", "auto-scaling-group")
        .text("Key", key)
        .text("Value", value)
        .text("PropagateAtLaunch", true)
}

fn write_activity<'x>(x: &'x mut Xml, world: &World, asg: &str, activity: &Activity) -> &'x mut Xml {
    x.text("ActivityId", &activity.id)
        .text("AutoScalingGroupName", asg)
        .text("Description", &activity.description)
        .text("Cause", "A difference between desired and actual capacity, or a user request.")
        .text("StartTime", world.timestamp(activity.at))
        .text("EndTime", world.timestamp(activity.at))
        .text("StatusCode", if activity.error.is_some() { "Failed" } else { "Successful" })
        .maybe("StatusMessage", activity.error.as_ref())
        .text("Progress", 100)
}

fn describe_tags(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let mut tags: Vec<_> =
        world.groups.values().flat_map(|g| g.tags.iter().map(|(key, value)| [&g.name, key, value])).collect();
    for (name, wanted) in call.filters("Filters.member", "Values.member") {
        let column = ["auto-scaling-group", "key", "value"].iter().position(|known| *known == name);
        let column =
            column.ok_or_else(|| Failure::invalid(call, format!("Filter type {name} is not valid")))?;
        tags.retain(|tag| wanted.contains(&tag[column].as_str()));
    }
    let (page, next) = PAGING.cut(world, call, tags, |[asg, key, _]| format!("{asg}\0{key}"))?;
    xml.members("Tags", page, |x, [asg, key, value]| write_tag(x, asg, key, value)).maybe("NextToken", next);
    Ok(())
}

fn describe_warm_pool(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let group = named_group(world, call)?;
    let warm = world.instances.values().filter(|i| i.is_warm() && i.asg.as_ref() == Some(&group.name));
    let (page, next) = Paging { most: 50, ..PAGING }.cut(world, call, warm, |i| i.id.clone())?;
    write_warm_pool(xml, group)
        .members("Instances", page, |x, i| write_instance(x, world, group, i, &i.lifecycle))
        .maybe("NextToken", next);
    Ok(())
}

fn describe_activities(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let groups = match call.param("AutoScalingGroupName") {
        "" => world.groups.values().collect(),
        _ => vec![named_group(world, call)?],
    };
    let mut all: Vec<_> = groups.iter().flat_map(|g| g.activities.iter().map(|a| (&g.name, a))).collect();
    all.sort_by_key(|(_, activity)| activity.at);
    // Activities are listed newest first. Their paging keys count from the oldest, so that new ones shift none.
    let all = all.into_iter().enumerate().rev();
    let paging = Paging { default: 100, ..PAGING };
    let (page, next) = paging.cut(world, call, all, |(n, _)| (usize::MAX - n).to_string())?;
    xml.members("Activities", page, |x, (_, (asg, a))| write_activity(x, world, asg, a))
        .maybe("NextToken", next);
    Ok(())
}

fn describe_refreshes(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let group = named_group(world, call)?;
    xml.members("InstanceRefreshes", &group.refresh_status, |x, status| {
        x.text("InstanceRefreshId", "08b91cf7-8fa6-48af-b6a6-d227f40f1b9b")
            .text("AutoScalingGroupName", &group.name)
            .text("Status", status)
    });
    Ok(())
}

fn describe_hooks(world: &World, call: &Call, xml: &mut Xml) -> Outcome {
    let group = named_group(world, call)?;
    xml.members("LifecycleHooks", &group.termination_hook, |x, (name, wait)| {
        let seconds = wait.max(&Duration::from_secs(1)).as_secs();
        x.text("LifecycleHookName", name)
            .text("AutoScalingGroupName", &group.name)
            .text("LifecycleTransition", "autoscaling:EC2_INSTANCE_TERMINATING")
            .text("HeartbeatTimeout", seconds)
            .text("GlobalTimeout", seconds.saturating_mul(100).min(172_800))
            .text("DefaultResult", "CONTINUE")
    });
    Ok(())
}

fn detach(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let asg = named_group(world, call)?.name.clone();
    let ids = instance_ids(call)?;
    for id in &ids {
        let Some(instance) = world.instances.get(*id).filter(|i| i.asg.as_ref() == Some(&asg)) else {
            return Err(Failure::invalid(
                call,
                format!("The instance {id} is not part of Auto Scaling group {asg}."),
            ));
        };
        if !matches!(instance.lifecycle.as_str(), "InService" | "Standby") {
            return Err(Failure::invalid(call, format!("The instance {id} is not in InService or Standby.")));
        }
    }
    let units = capacity(world, &ids);
    decrement(world.group(&asg), call, units)?;
    let before = world.group(&asg).activities.len();
    ids.iter().for_each(|id| world.begin_detach(id));
    xml.members("Activities", &world.groups[&asg].activities[before..], |x, a| {
        write_activity(x, world, &asg, a)
    });
    Ok(())
}

fn attach(world: &mut World, call: &Call) -> Outcome {
    let group = named_group(world, call)?;
    let (asg, ids) = (group.name.clone(), instance_ids(call)?);
    for id in &ids {
        let problem = match world.instances.get(*id) {
            None => "is not a valid instance",
            Some(instance) if !instance.is_running() => "is not in correct state",
            Some(instance) if instance.asg.is_some() => "is already part of an AutoScalingGroup",
            Some(_) => continue,
        };
        return Err(Failure::invalid(call, format!("Instance {id} {problem}.")));
    }
    let (desired, max, count) = (group.desired, group.max, capacity(world, &ids));
    if desired + count > max {
        let sizes = format!("AutoScalingGroup {asg} has max-size={max}, and desired-size={desired}");
        let advice = format!("To attach {count} instance(s), please update the AutoScalingGroup sizes");
        return Err(Failure::invalid(call, format!("{sizes}. {advice} appropriately.")));
    }
    world.group(&asg).desired += count;
    for id in ids {
        let instance = world.instance(id);
        (instance.asg, instance.stale) = (Some(asg.clone()), None);
        instance.tags.insert("aws:autoscaling:groupName".into(), asg.clone());
        world.enter_service(id);
    }
    Ok(())
}

fn terminate(world: &mut World, call: &Call, xml: &mut Xml) -> Outcome {
    let id = call.param("InstanceId");
    let is_managed = world.instances.get(id).is_some_and(|i| !i.is_warm() && i.lifecycle != "Terminated");
    let group = if is_managed { world.group_of(id) } else { None };
    let Some(asg) = group.map(|group| group.name.clone()) else {
        let message = format!("Instance Id not found - No managed instance found for instance ID: {id}");
        return Err(Failure::invalid(call, message));
    };
    if world.instances[id].lifecycle == "Detaching" {
        let message = format!("A scaling activity is in progress for instance {id}.");
        return Err(Failure::new(400, "ScalingActivityInProgress", message));
    }
    let units = capacity(world, &[id]);
    decrement(world.group(&asg), call, units)?;
    world.instance(id).terminate_calls += 1;
    if !world.instance(id).lifecycle.starts_with("Terminating") {
        world.retire(id, EndedBy::AutoScalingCall);
    }
    let activity = world.groups[&asg].activities.iter().rfind(|a| a.description.ends_with(id));
    xml.each("Activity", activity, |x, activity| write_activity(x, world, &asg, activity));
    Ok(())
}

fn set_desired(world: &mut World, call: &Call) -> Outcome {
    let Group { name, min, max, .. } = named_group(world, call)?.clone();
    let value = call.param("DesiredCapacity");
    world.group(&name).desired = value.parse().ok().filter(|n| (min..=max).contains(n)).ok_or_else(|| {
        Failure::invalid(
            call,
            format!("New SetDesiredCapacity value {value} is outside min {min} and max {max}."),
        )
    })?;
    Ok(())
}

fn capacity(world: &World, ids: &[&str]) -> usize {
    ids.iter().map(|id| world.instances[*id].weight.unwrap_or(1)).sum()
}

fn decrement(group: &mut Group, call: &Call, count: usize) -> Outcome {
    match call.param("ShouldDecrementDesiredCapacity") {
        "false" => {}
        "true" if group.desired >= group.min + count => group.desired -= count,
        "true" => {
            let message =
                format!("Removing {count} instance(s) without replacement violates min size {}.", group.min);
            return Err(Failure::invalid(call, message));
        }
        _ => return Err(Failure::invalid(call, "ShouldDecrementDesiredCapacity must not be null")),
    }
    Ok(())
}

fn instance_ids(call: &Call) -> Result<Vec<&str>, Failure> {
    let ids = call.list("InstanceIds.member", "");
    if !(1..=MAX_IDS).contains(&ids.len()) {
        return Err(Failure::invalid(call, format!("Between 1 and {MAX_IDS} instance ids must be given.")));
    }
    Ok(ids)
}

fn named_group<'a>(world: &'a World, call: &Call) -> Result<&'a Group, Failure> {
    let name = call.param("AutoScalingGroupName");
    let missing = || Failure::invalid(call, format!("AutoScalingGroup name not found - {name}"));
    world.groups.get(name).ok_or_else(missing)
}

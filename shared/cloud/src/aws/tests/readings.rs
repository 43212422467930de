//! What is read, what is passed over, and what fails a reading.

use std::collections::BTreeSet;

use kops_model::{
    FaultKind, Role,
    cloud::{Backend, BackendState},
    spec::{Cluster, InstanceGroup, Specs},
};
use kops_provider::aws::{Listing, LoadBalancer};

use super::*;

/// A scaling group with a warm pool. Its template and its one member are named after it.
fn group(name: &str) -> String {
    format!(
        "<member><AutoScalingGroupName>{name}</AutoScalingGroupName><WarmPoolConfiguration/>\
         <LaunchTemplate><LaunchTemplateId>lt-{name}</LaunchTemplateId><Version>$Latest</Version></LaunchTemplate>\
         <Instances><member><InstanceId>i-{name}</InstanceId></member></Instances>\
         <Tags><member><Key>KubernetesCluster</Key><Value>c</Value></member></Tags></member>"
    )
}

fn template(name: &str) -> String {
    format!(
        "<item><launchTemplateId>lt-{name}</launchTemplateId><launchTemplateName>{name}</launchTemplateName>\
         <defaultVersionNumber>1</defaultVersionNumber><latestVersionNumber>2</latestVersionNumber></item>"
    )
}

/// An account with these scaling groups and instances. Any call about a group called `broken` fails.
fn account(groups: &'static [&str], instances: &'static str) -> Server {
    Server::start(move |request| {
        let each = |show: fn(&str) -> String| groups.iter().copied().map(show).collect::<String>();
        match action(request) {
            _ if request.contains("broken") => error(400, "ValidationError"),
            "DescribeAutoScalingGroups" => {
                result(request, &format!("<AutoScalingGroups>{}</AutoScalingGroups>", each(group)))
            }
            "DescribeLaunchTemplates" => {
                ec2(request, &format!("<launchTemplates>{}</launchTemplates>", each(template)))
            }
            "DescribeWarmPool" => {
                result(request, "<Instances><member><InstanceId>i-warm</InstanceId></member></Instances>")
            }
            _ => ec2(
                request,
                &format!(
                    "<reservationSet><item><instancesSet>{instances}</instancesSet></item></reservationSet>"
                ),
            ),
        }
    })
}

/// Reads the fleet of a cluster whose store has these groups.
async fn fleet_of(server: &Server, groups: &[&str]) -> Result<Listing, kops_model::Fault> {
    let groups = groups.iter().map(|&name| InstanceGroup::named(name.into(), Role::Node)).collect();
    let specs = Specs { cluster: Cluster::named("c"), groups };
    Aws::for_specs(&session(server).await, &specs, REGION).await?.0.list().await
}

#[tokio::test]
async fn a_scaling_group_that_cannot_be_read_fails_the_reading_only_if_it_is_ours() {
    let server = account(&["a.c", "broken.c", "broken-by-another-team"], "");
    let fleet = fleet_of(&server, &["a"]).await.unwrap();
    assert_eq!(fleet.groups[0].launch.as_ref().unwrap().to_string(), "lt-a.c:2");
    assert_eq!(fleet.groups.iter().map(|group| group.members.len()).collect::<Vec<_>>(), [2, 1, 1]);
    assert_eq!(fleet_of(&server, &["a", "broken"]).await.unwrap_err().kind, FaultKind::Rejected);
    assert!(fleet_of(&server, &[]).await.is_err(), "without a store, a name like kOps' is ours");
    fleet_of(&account(&["a.c", "broken-by-another-team"], ""), &[]).await.unwrap();
}

#[tokio::test]
async fn an_instance_that_cannot_be_read_fails_the_reading_only_if_it_is_ours() {
    let instances = "<item><instanceId>i-b.c</instanceId><launchTime>never</launchTime>\
        <instanceState><name>running</name></instanceState></item>\
        <item><instanceId>i-detached</instanceId><tagSet><item/>\
        <item><key>kops.k8s.io/instancegroup</key><value>d</value></item></tagSet></item><item/>";
    let server = account(&["a.c", "b.c"], instances);
    assert_eq!(fleet_of(&server, &["a"]).await.unwrap().instances, []);
    assert!(fleet_of(&server, &["a", "b"]).await.unwrap_err().cause.contains("i-b.c"));
    assert!(fleet_of(&server, &["a", "d"]).await.unwrap_err().cause.contains("i-detached"));
}

#[tokio::test]
async fn only_the_warm_pools_of_watched_groups_are_read_again() {
    let server = account(&["a.c", "b.c"], "");
    let (aws, watched) = (aws(&server).await, BTreeSet::from(["a.c".to_owned()]));
    for _ in 0..3 {
        let fleet = aws.list_again(Some(&watched)).await.unwrap();
        assert!(fleet.groups.iter().all(|group| group.members[1].id.as_str() == "i-warm"));
    }
    let reads = || ["a.c", "b.c"].map(|name| server.requests(&format!("AutoScalingGroupName={name}")).len());
    assert_eq!(reads(), [3, 1]);
    aws.list_again(None).await.unwrap();
    assert_eq!(reads(), [4, 2]);
}

#[tokio::test]
async fn a_poll_asks_ec2_for_the_awaited_groups_and_keeps_the_instances_of_the_others() {
    let instance = |id: &str, group: &str| {
        format!(
            "<item><instanceId>{id}</instanceId><launchTime>2026-01-02T03:04:05Z</launchTime>\
             <instanceState><name>running</name></instanceState>\
             <tagSet><item><key>kops.k8s.io/instancegroup</key><value>{group}</value></item></tagSet></item>"
        )
    };
    let server = Server::start(move |request| {
        if action(request) == "DescribeAutoScalingGroups" {
            return result(request, "<AutoScalingGroups/>");
        }
        let listed = if request.contains("instancegroup&Filter.3.Value.1=a") {
            instance("i-new", "a")
        } else {
            instance("i-old", "a") + &instance("i-other", "b")
        };
        ec2(
            request,
            &format!("<reservationSet><item><instancesSet>{listed}</instancesSet></item></reservationSet>"),
        )
    });
    let (aws, awaited) = (aws(&server).await, BTreeSet::from(["a".into()]));
    for expected in [["i-old", "i-other"], ["i-new", "i-other"], ["i-new", "i-other"]] {
        let listing = aws.list_awaited(&BTreeSet::new(), &awaited).await.unwrap();
        assert_eq!(listing.instances.iter().map(|it| it.id.as_str()).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn protection_is_denied_only_by_a_value_or_by_the_instance_being_gone() {
    let server =
        Server::start(|request| match request.split_once("InstanceId=i-").unwrap().1.split('&').next() {
            Some("gone") => error(400, "InvalidInstanceID.NotFound"),
            Some("denied") => error(403, "UnauthorizedOperation"),
            Some("blank") => ec2(request, "<disableApiTermination/>"),
            value => ec2(
                request,
                &format!("<disableApiTermination><value>{}</value></disableApiTermination>", value.unwrap()),
            ),
        });
    let aws = aws(&server).await;
    for (id, expected) in [
        ("i-true", Some(true)),
        ("i-false", Some(false)),
        ("i-gone", Some(false)),
        ("i-denied", None),
        ("i-blank", None),
    ] {
        assert_eq!(aws.is_protected_from_termination(&id.into()).await.ok(), expected, "{id}");
    }
}

#[tokio::test]
async fn targets_are_registered_on_their_own_ports() {
    let server = Server::start(|request| result(request, ""));
    let target = |port| Backend { id: "i-1".into(), port: Some(port), state: BackendState::Healthy };
    let balancer = LoadBalancer::TargetGroup("arn".into());
    aws(&server).await.register(&balancer, &[target(80), target(8443)]).await.unwrap();
    let sent = server.requests("RegisterTargets").concat();
    assert!(
        sent.contains("Targets.member.1.Port=80&") && sent.ends_with("Targets.member.2.Port=8443"),
        "{sent}"
    );
}

#[tokio::test]
async fn someone_else_s_balancer_may_vanish_while_ours_is_looked_for() {
    let server = Server::start(|request| match action(request) {
        "DescribeLoadBalancers" => result(
            request,
            "<LoadBalancers><member><LoadBalancerArn>theirs</LoadBalancerArn></member>\
             <member><LoadBalancerArn>ours</LoadBalancerArn><DNSName>api</DNSName></member></LoadBalancers>",
        ),
        _ if request.contains("theirs") => error(400, "LoadBalancerNotFound"),
        _ => result(
            request,
            "<TagDescriptions><member><ResourceArn>ours</ResourceArn><Tags>\
             <member><Key>KubernetesCluster</Key><Value>c</Value></member>\
             <member><Key>Name</Key><Value>api.c</Value></member></Tags></member></TagDescriptions>",
        ),
    });
    assert_eq!(aws(&server).await.api_load_balancer(false).await.unwrap().as_deref(), Some("api"));
}

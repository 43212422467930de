//! The world's rules, on a clock that the tests move, and the server's reachability.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::*;

const ASG: &str = "nodes.lab.k8s.local";
const EC2: &str = "Version=2016-11-15";
const SECOND: Duration = Duration::from_secs(1);

/// Two workers in a target group that drains for a second. Returns the group's ARN and one worker.
fn two_workers() -> (World, String, String) {
    let mut world = World::new("eu-west-1");
    let arn = world.add_target_group("web", SECOND);
    let setup = GroupSetup::new("lab.k8s.local", "nodes", Role::Node, 2);
    world.add_group(GroupSetup { target_groups: vec![arn.clone()], ..setup });
    let id = world.members(ASG).remove(0);
    (world, arn, id)
}

fn pass(world: &mut World, millis: u32) {
    for _ in 0..millis / 10 {
        world.advance(world.now + Duration::from_millis(10));
    }
}

fn post(world: &mut World, form: &str) -> String {
    world.call(form).1
}

#[test]
fn a_detached_instance_drains_and_runs_on_while_a_current_one_replaces_it() {
    let (mut world, arn, id) = two_workers();
    world.outdate(ASG);
    world.detach(&id);
    let describe = "Version=2011-01-01&Action=DescribeAutoScalingGroups";
    assert!(post(&mut world, describe).contains(&id), "the listing lags");
    pass(&mut world, 500);
    assert!(!post(&mut world, describe).contains(&id));
    let new = world.instances.values().find(|i| !i.seeded).unwrap();
    assert_eq!((new.template_version, new.lifecycle.as_str()), (2, "InService"));
    assert_eq!(world.balancer(&arn).targets[&id].state, TargetState::Draining);
    pass(&mut world, 600);
    let balancer = &world.balancers[&arn];
    assert_eq!((balancer.targets.len(), balancer.healthy(), balancer.lowest_healthy), (2, 2, 1));
    assert!(world.instance(&id).is_running());
}

#[test]
fn a_group_replaces_an_ec2_termination_only_once_it_notices() {
    let (mut world, arn, id) = two_workers();
    let ends = Arc::new(AtomicUsize::new(0));
    let counter = ends.clone();
    world.end_hooks.push(Box::new(move |_| _ = counter.fetch_add(1, Ordering::Relaxed)));
    for extra in ["&DryRun=true", "", ""] {
        post(&mut world, &format!("Version=2016-11-15&Action=TerminateInstances&InstanceId.1={id}{extra}"));
    }
    pass(&mut world, 200);
    assert_eq!(world.instances.len(), 2);
    pass(&mut world, 200);
    assert_eq!(world.instances.len(), 3);
    let ending = world.instance(&id).ended.clone().unwrap();
    assert_eq!((ending.by, ending.still_in_balancers), (EndedBy::Ec2Call, vec![arn]));
    assert_eq!((world.instance(&id).terminate_calls, world.writes().len()), (2, 2));
    assert_eq!(ends.load(Ordering::Relaxed), 1);
}

#[test]
fn auto_scaling_waits_for_the_drain_and_then_the_hook() {
    let (mut world, _, id) = two_workers();
    world.group(ASG).termination_hook = Some(("hold".into(), SECOND));
    world.retire(&id, EndedBy::AutoScalingCall);
    for (lifecycle, running) in [("Terminating", true), ("Terminating:Wait", true), ("Terminated", false)] {
        pass(&mut world, 800);
        let instance = &world.instances[&id];
        assert_eq!((instance.lifecycle.as_str(), instance.is_running()), (lifecycle, running));
        assert_eq!(world.members(ASG).len(), 2);
    }
}

#[test]
fn nothing_launches_while_launch_is_suspended_or_failing() {
    let (mut world, _, id) = two_workers();
    world.group(ASG).suspended.insert("Launch".into());
    world.detach(&id);
    pass(&mut world, 100);
    world.group(ASG).suspended.clear();
    world.group(ASG).launch_error = Some("no capacity".into());
    pass(&mut world, 100);
    assert_eq!(world.members(ASG).len(), 1);
    assert_eq!(world.group(ASG).activities.last().unwrap().error.as_deref(), Some("no capacity"));
    world.group(ASG).launch_error = None;
    pass(&mut world, 100);
    assert_eq!(world.members(ASG).len(), 2);
}

#[test]
fn scale_in_spares_protected_instances() {
    let (mut world, _, id) = two_workers();
    world.instance(&id).protected = true;
    world.group(ASG).desired = 0;
    pass(&mut world, 100);
    assert_eq!(world.members(ASG), [id]);
}

#[test]
fn an_outdated_warm_instance_is_launched_before_a_fresh_one() {
    let (mut world, _, id) = two_workers();
    let warm = world.add_warm(ASG);
    world.outdate(ASG);
    world.detach(&id);
    pass(&mut world, 300);
    assert!(world.members(ASG).contains(&warm));
    let pool: Vec<_> = world.instances.values().filter(|i| i.is_warm()).map(|i| i.template_version).collect();
    assert_eq!(pool, [2]);
}

#[test]
fn etcd_volumes_move_only_once_their_holder_has_terminated() {
    let mut world = World::new("eu-west-1");
    let asg = world.add_group(GroupSetup::new("lab.k8s.local", "cp-a", Role::ControlPlane, 1));
    let holders = |w: &World| w.volumes.values().map(|v| v.attached_to.clone().unwrap()).collect::<Vec<_>>();
    let old = world.members(&asg).remove(0);
    world.detach(&old);
    pass(&mut world, 500);
    assert_eq!(holders(&world), [old.as_str(); 2]);
    world.lose(&old);
    pass(&mut world, 200);
    assert_eq!(holders(&world), [world.members(&asg)[0].as_str(); 2]);
}

#[test]
fn a_detach_reaches_the_balancer_late_and_undoes_a_registration_made_before_then() {
    let (mut world, arn, id) = two_workers();
    world.detach_delay = SECOND;
    world.begin_detach(&id);
    world.register(&arn, &id);
    pass(&mut world, 900);
    assert_eq!(world.balancer(&arn).targets[&id].state, TargetState::Healthy);
    assert_eq!(world.members(ASG).len(), 2, "the replacement does not wait");
    pass(&mut world, 200);
    assert_eq!(world.balancer(&arn).targets[&id].state, TargetState::Draining);
    assert_eq!(world.instance(&id).lifecycle, "Detaching");
    world.register(&arn, &id);
    pass(&mut world, 1000);
    assert_eq!(world.balancer(&arn).targets[&id].state, TargetState::Healthy);
    assert_eq!(world.instance(&id).asg, None);
}

#[test]
fn termination_protection_stops_ec2_and_not_auto_scaling() {
    let (mut world, _, id) = two_workers();
    world.instance(&id).disable_api_termination = true;
    let read = format!("Action=DescribeInstanceAttribute&Attribute=disableApiTermination&InstanceId={id}");
    assert!(post(&mut world, &format!("{EC2}&{read}")).contains("<disableApiTermination><value>true<"));
    let answer = post(&mut world, &format!("{EC2}&Action=TerminateInstances&InstanceId.1={id}"));
    assert!(answer.contains("OperationNotPermitted") && world.instance(&id).ended.is_none());
    let action = "Action=TerminateInstanceInAutoScalingGroup&ShouldDecrementDesiredCapacity=false";
    post(&mut world, &format!("Version=2011-01-01&{action}&InstanceId={id}"));
    assert!(world.instance(&id).ended.is_some());
}

#[test]
fn a_group_with_weights_launches_by_capacity() {
    let (mut world, _, _) = two_workers();
    world.set_weight(ASG, 4);
    world.group(ASG).desired += 1;
    pass(&mut world, 500);
    assert_eq!((world.group(ASG).desired, world.instances.len(), world.members(ASG).len()), (9, 3, 3));
}

#[test]
fn a_target_on_another_port_goes_only_when_that_port_is_named() {
    let (mut world, arn, id) = two_workers();
    world.add_target(&arn, &id, 8080);
    let form =
        format!("Version=2015-12-01&Action=DeregisterTargets&TargetGroupArn={arn}&Targets.member.1.Id={id}");
    post(&mut world, &form);
    assert_eq!(world.balancer(&arn).healthy(), 2);
    post(&mut world, &format!("{form}&Targets.member.1.Port=8080"));
    assert_eq!(world.balancer(&arn).healthy(), 1);
}

#[test]
fn a_bulky_instance_is_about_26_kb() {
    let (mut world, _, id) = two_workers();
    world.bulky_instances = true;
    let size = post(&mut world, &format!("{EC2}&Action=DescribeInstances&InstanceId.1={id}")).len();
    assert!((24_000..29_000).contains(&size), "{size}");
}

#[test]
fn a_filtered_page_may_be_empty_and_have_a_successor() {
    let (mut world, _, _) = two_workers();
    world.add_group(GroupSetup::new("other.k8s.local", "nodes", Role::Node, 5));
    let form = "Action=DescribeInstances&MaxResults=5&Filter.1.Name=tag:Name&Filter.1.Value.1=none";
    let answer = post(&mut world, &format!("{EC2}&{form}"));
    assert!(answer.contains("<reservationSet></reservationSet><nextToken>"), "{answer}");
}

/// The request is the example of a GET in S3's manual on signing.
#[test]
fn a_signature_needs_the_right_secret_and_about_the_right_time() {
    let authorization = "AWS4-HMAC-SHA256 Credential=AKIAIOSFODNN7EXAMPLE/20130524/us-east-1/s3/aws4_request,\
        SignedHeaders=host;range;x-amz-content-sha256;x-amz-date,\
        Signature=f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41";
    let request = http::Request::get("/test.txt")
        .header("authorization", authorization)
        .header("host", "examplebucket.s3.amazonaws.com")
        .header("range", "bytes=0-9")
        .header("x-amz-content-sha256", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855")
        .header("x-amz-date", "20130524T000000Z");
    let request = wire::Request { head: request.body(()).unwrap().into_parts().0, body: Default::default() };
    let answer = |world: &mut World| String::from_utf8(world.handle(&request).body).unwrap();
    let mut world = World::new("us-east-1");
    assert!(answer(&mut world).contains("SignatureDoesNotMatch"));
    world.secrets.insert("AKIAIOSFODNN7EXAMPLE".into(), "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY".into());
    assert!(answer(&mut world).contains("RequestTimeTooSkewed"));
    world.clock_ahead_seconds = 1_369_353_600 - jiff::Timestamp::now().as_second();
    assert!(answer(&mut world).contains("NoSuchBucket"));
}

#[tokio::test]
async fn the_server_refuses_hangs_and_comes_back_on_one_port() {
    let aws = Aws::start("eu-west-1").await.unwrap();
    let ask = |patience| -> std::io::Result<String> {
        let mut stream = TcpStream::connect(aws.server.address)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(b"GET /bucket/key HTTP/1.0\r\n\r\n")?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).map(|_| answer)
    };
    aws.with(|world| world.put_object("bucket", "key", "content"));
    aws.with(|world| world.checks_signatures = false);
    aws.set_reachability(Reachability::Refuse);
    assert_eq!(ask(SECOND).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    aws.set_reachability(Reachability::Hang);
    assert_eq!(ask(SECOND / 10).unwrap_err().kind(), ErrorKind::WouldBlock);
    aws.set_reachability(Reachability::Up);
    assert!(ask(SECOND * 10).unwrap().ends_with("content"));
}

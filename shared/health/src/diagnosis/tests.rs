use std::time::Duration;

use kops_model::{
    cloud::{Backend, Balancer},
    fixture::Example,
};

use super::*;

const GROUPS: [&str; 3] = ["cp0", "cp1", "cp2"];

/// Three control-plane machines that look sound, behind a load balancer if their health there is given.
struct Outage {
    cluster: Example,
    targets: Option<BackendState>,
    without_volumes: usize,
    launch_error: Option<&'static str>,
    evidence: Evidence,
}

fn cause(contact: Contact, change: impl FnOnce(&mut Outage)) -> Cause {
    let evidence = Evidence { contact: Some(contact), ..Evidence::default() };
    let cluster = Example::default().control_plane(3);
    let mut outage = Outage { cluster, targets: None, without_volumes: 0, launch_error: None, evidence };
    change(&mut outage);
    let (balancer, ids) =
        (Balancer::new("target group", "api", "api"), GROUPS.map(|it| InstanceId::from(format!("{it}-0"))));
    for group in GROUPS {
        outage.cluster.pool(group).balancers.extend(outage.targets.map(|_| balancer.clone()));
    }
    let mut snapshot = outage.cluster.snapshot();
    snapshot.etcd_volumes = Some(ids[outage.without_volumes..].iter().cloned().collect());
    if let Some(state) = outage.targets {
        snapshot.backends.insert(balancer, ids.map(|id| Backend { id, port: Some(443), state }).into());
    }
    if let Some(error) = outage.launch_error {
        snapshot.launch_errors = GROUPS.map(|group| (group.into(), error.into())).into();
    }
    diagnose(&snapshot, outage.evidence).cause
}

#[test]
fn a_launch_error_is_told_apart_by_its_text() {
    let errors = [
        ("We currently do not have sufficient m5.large capacity in the Availability Zone", Cause::NoCapacity),
        ("The image id '[ami-0abc]' does not exist. Launching EC2 instance failed.", Cause::BadImage),
        ("Client.InternalError: Client error on launch", Cause::LaunchFailed),
    ];
    for (error, expected) in errors {
        let found = cause(Contact::NoAnswer, |outage| {
            GROUPS[..2].iter().for_each(|group| outage.cluster.in_cloud(group).machines.clear());
            outage.launch_error = Some(error);
        });
        assert_eq!(found, expected);
    }
}

#[test]
fn a_fault_explains_the_outage_only_if_it_costs_the_quorum() {
    assert_eq!(cause(Contact::NoAnswer, |it| it.without_volumes = 2), Cause::VolumeNotAttached);
    assert_eq!(cause(Contact::NoAnswer, |it| it.without_volumes = 1), Cause::ClosedRoute);
}

#[test]
fn a_failed_boot_comes_before_the_volumes_that_it_left_unattached() {
    let panic = |outage: &mut Outage| {
        outage.evidence.consoles = ["cp0-0", "cp1-0"].map(|id| (id.into(), "Kernel panic".into())).into();
    };
    assert_eq!(cause(Contact::Refused, |it| (panic(it), it.without_volumes = 2).1), Cause::BadImage);
    assert_eq!(
        cause(Contact::NoAnswer, |it| (panic(it), it.targets = Some(BackendState::Healthy)).1),
        Cause::ClosedRoute
    );
}

#[test]
fn with_sound_machines_our_own_connection_and_the_load_balancer_decide() {
    use BackendState::*;
    let cases = [
        (Contact::Refused, None, Cause::NotListening),
        (Contact::Refused, Some(Healthy), Cause::ClosedRoute),
        (Contact::NoAnswer, Some(Unhealthy), Cause::NotListening),
        (Contact::NoAddress, Some(Healthy), Cause::Dns),
        (Contact::Answered(None), Some(Healthy), Cause::NotServing),
        (Contact::Answered(Some(Timestamp::UNIX_EPOCH)), Some(Healthy), Cause::CertificateExpired),
    ];
    for (contact, targets, expected) in cases {
        assert_eq!(cause(contact, |outage| outage.targets = targets), expected, "{contact:?} {targets:?}");
    }
    let just_launched = |outage: &mut Outage| {
        for id in ["cp0-0", "cp1-0"] {
            outage.cluster.machine(id).launched = Example::now() - Duration::from_mins(2);
        }
    };
    assert_eq!(cause(Contact::Refused, just_launched), Cause::Starting);
}

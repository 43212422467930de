//! With the API down, the cloud tells why.

use std::{
    fs,
    time::{Duration, Instant},
};

use kops_lab::{ApiState, Builder, Lab, aws::State};
use serde_json::json;

use super::{column, validate};
use crate::{
    etcd::etcd,
    plugin::{Ended, Launch, kubectl},
    roll::support::{CONTROL_PLANE, instances},
};

fn builder() -> Builder {
    let lab = Lab::builder().control_plane(3).etcd_manifests().frozen(1);
    CONTROL_PLANE.iter().fold(lab, |lab, group| lab.target_group(group, Duration::ZERO))
}

/// The time is logged, not asserted.
#[track_caller]
fn assert_cause(lab: &Lab, code: i32, cause: &str) -> Ended {
    let began = Instant::now();
    let run = validate(lab, "").exits(code).says(&format!("Likely cause: {cause}"));
    eprintln!("after {:.1?}:\n{}", began.elapsed(), run.stderr);
    run
}

/// Ends the control plane's machines, and waits until `has_settled` holds for each group.
fn replace_control_plane(lab: &Lab, has_settled: impl Fn(&str) -> bool) {
    lab.front().set_api(ApiState::Hang);
    for id in instances(lab, &CONTROL_PLANE) {
        lab.aws().with(|world| world.lose(&id));
    }
    lab.wait_until("the groups have settled", Lab::TIMEOUT, || CONTROL_PLANE.into_iter().all(&has_settled));
}

fn has_new_machine(lab: &Lab, group: &str) -> bool {
    let ids = lab.instances(group);
    lab.aws().with(|world| {
        ids.iter().any(|id| !world.instances[id].seeded && world.instances[id].state == State::Running)
    })
}

#[test]
fn machines_that_fail_in_nodeup_are_shown_by_all_three_commands() {
    let lab = builder().start();
    replace_control_plane(&lab, |group| has_new_machine(&lab, group));
    let ids = instances(&lab, &CONTROL_PLANE);
    let error = "nodeup[812]: error running task \"containerd\": hash mismatch";
    for group in CONTROL_PLANE {
        let (asg, id) = (lab.asg(group), &lab.instances(group)[0]);
        let arn = lab.aws().with(|world| world.group(&asg).target_groups[0].clone());
        lab.aws().with(|world| world.set_raw_target_state(&arn, id, "unhealthy"));
        let console = format!("{error}\n{}\x1b[0mlogin:\n", "ssh-ed25519 AAAA\n".repeat(30));
        lab.aws().with(|world| world.instance(id).console += &console);
    }

    let validated = assert_cause(&lab, 2, "a bad image");
    assert_eq!(validated.stdout, "");
    lab.front().set_api(ApiState::Refuse);
    let status = etcd(&lab, "status -o json").run().exits(2);
    let diagnosis = &status.json()["diagnosis"];
    assert_eq!(
        (&diagnosis["cause"], column(&diagnosis["machines"], "state")),
        (&json!("bad-image"), vec!["running"; 3])
    );
    let dir = lab.home().join("dump");
    let dump = format!("kops-toolbox dump --dir {} --ssh-config {}", dir.display(), lab.no_ssh().display());
    kubectl(&lab, &dump).run().exits(0);
    for text in [validated.stderr, status.stderr, fs::read_to_string(dir.join("summary.md")).unwrap()] {
        assert!(ids.iter().all(|id| text.contains(&format!("console of {id}:\n  | {error}\n"))), "{text}");
        assert!(text.contains("  | login:\n") && text.contains("Likely cause: a bad image"), "{text}");
    }
}

#[test]
fn a_launch_error_fails_validation_and_is_the_cause() {
    let lab = builder().start();
    let error =
        "We currently do not have sufficient t3.medium capacity in the Availability Zone you requested";
    for asg in CONTROL_PLANE.map(|group| lab.asg(group)) {
        lab.aws().with(|world| world.group(&asg).launch_error = Some(error.into()));
    }
    replace_control_plane(&lab, |group| {
        let asg = lab.asg(group);
        lab.aws().with(|world| world.group(&asg).activities.iter().any(|it| it.error.is_some()))
    });
    assert_cause(&lab, 1, "no capacity").says(error);
    lab.front().set_api(ApiState::Refuse);
    assert_eq!(validate(&lab, "-o json").exits(1).json()["diagnosis"]["cause"], "no-capacity");
}

#[test]
fn volumes_that_are_not_attached_are_the_cause() {
    let lab = builder().start();
    lab.aws().with(|world| world.volumes.values_mut().for_each(|volume| volume.stuck = true));
    replace_control_plane(&lab, |group| has_new_machine(&lab, group));
    assert_cause(&lab, 2, "an etcd volume is not attached");
}

#[test]
fn with_a_sound_control_plane_the_route_is_the_cause() {
    let lab = builder().start();
    lab.front().set_api(ApiState::Hang);
    assert_cause(&lab, 2, "a closed route from here");

    lab.front().set_api(ApiState::Refuse);
    lab.aws().with(|world| {
        world.faults.denied.extend(["ec2:GetConsoleOutput".into(), "ec2:DescribeVolumes".into()])
    });
    assert_cause(&lab, 2, "a closed route").says("ec2:GetConsoleOutput").says("unknown");

    lab.front().set_api(ApiState::Up);
    let without_rights =
        format!("--kubeconfig {}", lab.service_account_kubeconfig("default", "nobody").display());
    assert!(!validate(&lab, &without_rights).exits(2).stderr.contains("Likely cause"));
}

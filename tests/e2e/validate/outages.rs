//! With the API or the cloud down, health is unknown, unless the other source shows a failure.

use std::time::Instant;

use kops_lab::{ApiState, Lab, aws::Reachability};

use super::{column, set_condition, validate};
use crate::{labs::small_frozen_lab, plugin::Ended};

/// Asserts that validation exits 2, prints no report and names `source`. The time is logged, not asserted.
#[track_caller]
fn assert_unknown(lab: &Lab, source: &str) -> Ended {
    let began = Instant::now();
    let run = validate(lab, "").exits(2).says(source);
    eprintln!("after {:.1?}:\n{}", began.elapsed(), run.stderr);
    assert_eq!(run.stdout, "");
    run
}

#[test]
fn a_dead_api_exits_2_unless_the_cloud_proves_a_failure() {
    let lab = Lab::builder().workers("spot", 1).frozen(1).start();
    for (state, cause) in
        [(ApiState::Hang, "no answer"), (ApiState::ServerErrors, "HTTP 50"), (ApiState::Refuse, "refused")]
    {
        lab.front().set_api(state);
        assert_unknown(&lab, &lab.front().url()).says(cause);
    }

    let (asg, reason) = (lab.asg("spot"), "There is no Spot capacity available that matches your request");
    lab.aws().with(|world| {
        world.group(&asg).launch_error = Some(reason.into());
        world.group(&asg).desired = 3;
    });
    lab.wait_until("a launch has failed", Lab::TIMEOUT, || {
        lab.aws().with(|world| world.group(&asg).activities.iter().any(|it| it.error.is_some()))
    });
    for (state, skipped) in [(ApiState::Refuse, &["a source that failed"][..]), (ApiState::Up, &[])] {
        lab.front().set_api(state);
        let report = validate(&lab, "-o json").exits(1).json();
        let failures = &report["failures"];
        assert_eq!(
            (column(failures, "type"), column(failures, "name")),
            (vec!["InstanceGroup"], vec!["spot"])
        );
        assert_eq!(failures[0]["message"], r#"InstanceGroup "spot" did not have enough nodes 1 vs 3"#);
        assert_eq!(failures[0]["hint"], format!("its latest launch failed: {reason}"));
        assert_eq!(column(&report["skipped"], "check"), skipped);
    }
}

#[test]
fn a_dead_cloud_exits_2_unless_the_api_proves_a_failure() {
    let lab = small_frozen_lab();
    let node = &lab.instances("nodes")[0];
    for (state, cause) in [(Reachability::Hang, "no answer"), (Reachability::Refuse, "refused")] {
        lab.aws().set_reachability(state);
        assert_unknown(&lab, "s3://lab-state").says(cause);
    }

    set_condition(&lab, node, "Ready", "False");
    let report = validate(&lab, "-o json").exits(1).says("Also, could not read s3://lab-state").json();
    assert_eq!(column(&report["failures"], "name"), [node]);
}

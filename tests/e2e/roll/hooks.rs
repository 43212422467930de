//! An `--after-replace` hook that failed, or that a crash skipped, runs again in the next roll.

use std::{fs, process::Command};

use kops_lab::Lab;

use super::support::*;
use crate::plugin::{Launch, roll};

/// A roll whose hook notes the instance, and then exits with `code`.
fn roll_with_hook(lab: &Lab, code: i32) -> Command {
    let mut command = roll(lab, "--after-replace");
    command.arg(format!("echo $KOPS_INSTANCE_ID >>~/hooks; exit {code}"));
    command
}

fn hooks_run(lab: &Lab) -> Vec<String> {
    fs::read_to_string(lab.home().join("hooks")).unwrap().lines().map(Into::into).collect()
}

#[test]
fn retries_take_no_further_node_until_the_failed_hook_passes() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.outdate("nodes");
    let old = lab.instances("nodes");

    for _ in 0..3 {
        roll_with_hook(&lab, 1).run().exits(1);
    }
    let [first] = &terminated(&lab)[..] else { panic!("{:?} are gone", terminated(&lab)) };
    assert_eq!(hooks_run(&lab), [first.as_str(); 3]);

    roll_with_hook(&lab, 0).run().exits(0);
    let second = old.iter().find(|id| *id != first).unwrap();
    assert_eq!(hooks_run(&lab)[3..], [first.as_str(), second]);
    assert_replaced(&lab, &["nodes"], &old);
}

#[test]
fn a_hook_that_a_crash_skipped_runs_before_another_node_goes() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.outdate("nodes");
    let barrier = WriteBarrier::install(&lab);
    let mut running = roll_with_hook(&lab, 1).start();
    barrier.on_write(|write| write.is("TerminateInstances"), || running.child.kill().unwrap());
    running.wait();
    clear_dead_holder(&lab);

    roll_with_hook(&lab, 1).run().exits(1);

    assert_eq!(terminated(&lab).len(), 1);
    assert_eq!(hooks_run(&lab), terminated(&lab));
}

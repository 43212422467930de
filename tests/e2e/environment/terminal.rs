//! What reaches stdout and stderr.

use std::io;

use kops_lab::Lab;

use super::set_ready;
use crate::{
    labs::small_frozen_lab,
    plugin::{Launch, kubectl},
};

#[test]
fn level_1_logs_the_choices_and_level_2_the_requests() {
    let lab = &small_frozen_lab();
    let run = (kubectl(lab, "kops-validate -v 1").run().exits(0))
        .says(&format!("State store: {}", lab.store().url()))
        .says(&format!("AWS region: {}", Lab::REGION))
        .says(&format!("Kubernetes API: {}", lab.front().url()))
        .says(&format!("Kubernetes credentials: context {}", Lab::CLUSTER));
    assert!(!run.stderr.contains("/api/v1/nodes"), "{}", run.stderr);
    kubectl(lab, "kops-validate -v 2").run().exits(0).says("/api/v1/nodes").says("ec2:DescribeInstances");
}

#[test]
fn a_closed_pipe_does_not_change_the_exit_code() {
    let lab = &small_frozen_lab();
    for (ready, args, code) in [
        ("False", "kops-validate -o json", 1),
        ("True", "kops-validate -v 2", 0),
        ("True", "kops-rolling-update", 0),
        ("True", "kops-toolbox --help", 0),
    ] {
        set_ready(lab, ready, "");
        let (_, pipe) = io::pipe().unwrap();
        let status = kubectl(lab, args).stdout(pipe.try_clone().unwrap()).stderr(pipe).status().unwrap();
        assert_eq!(status.code(), Some(code), "{args}");
    }
}

#[test]
fn control_characters_from_the_cluster_are_shown_and_not_sent() {
    let lab = &small_frozen_lab();
    set_ready(lab, "False", "marker\x1b[2J\x07\r\u{9b}\u{202e}");
    for args in ["", "-o json", "-o yaml", "-v 2"] {
        let run = kubectl(lab, &format!("kops-validate {args}")).run().exits(1).prints("marker\\");
        let raw = |c: char| c.is_control() && c != '\n' && c != '\t' || c == '\u{202e}';
        assert!(!run.stdout.contains(raw) && !run.stderr.contains(raw), "{run:?}");
    }
}

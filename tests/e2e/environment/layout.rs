//! What a terminal gets in place of the text for a pipe.

use std::process::Command;

use super::{
    pty::{COLUMNS, Terminal},
    set_ready,
};
use crate::{labs::small_frozen_lab, plugin::kubectl};

fn on_a_terminal(lab: &kops_lab::Lab, command: Command, last_words: &str) -> String {
    let (terminal, mut child) = Terminal::run(command);
    lab.wait_until("it has printed all", kops_lab::Lab::TIMEOUT, || terminal.so_far().contains(last_words));
    child.wait().unwrap();
    terminal.so_far()
}

#[test]
fn tables_fit_and_the_verdict_has_a_colour() {
    let lab = &small_frozen_lab();
    let healthy = on_a_terminal(lab, kubectl(lab, "kops-validate"), "is ready");
    assert!(healthy.contains("\x1b[32m") && !healthy.contains('\t'), "{healthy:?}");
    let mut plain = kubectl(lab, "kops-validate");
    plain.env("NO_COLOR", "1");
    assert!(!on_a_terminal(lab, plain, "is ready").contains("\x1b[32m"));

    set_ready(lab, "False", &"a long reason ".repeat(20));
    let failed = on_a_terminal(lab, kubectl(lab, "kops-validate"), "Validation Failed");
    let (_, errors) = failed.split_once("VALIDATION ERRORS").unwrap();
    assert!(errors.contains("\x1b[31m") && errors.matches("reason").count() == 20, "{failed:?}");
    assert!(errors.lines().all(|line| line.chars().count() <= COLUMNS.into()), "{failed}");
}

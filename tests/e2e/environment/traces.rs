//! The trace file: when and where it is written, and what it holds.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, thread::sleep, time::Duration};

use kops_lab::{ApiState, Budget, Lab};
use tempfile::TempDir;

use super::trace_reader::{Span, read};
use crate::{
    access::{Environment, account::Account},
    plugin::{Launch, Running, SHORT_DELAYS, kubectl, roll},
    roll::support::{instances_with_event, interrupt, sorted},
};

const FILE: &str = "OTEL_EXPORTER_OTLP_TRACES_FILE";

fn named<'a>(spans: &'a [Span], name: &str) -> Vec<&'a Span> {
    spans.iter().filter(|span| span.name == name).collect()
}

fn holds(path: &Path, text: &str) -> bool {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains(text)
}

fn entries(folder: &Path) -> Vec<String> {
    sorted(folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()))
}

fn outdated_lab() -> Lab {
    let lab = Lab::builder().workers("nodes", 2).local_store().start();
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    lab.outdate("nodes");
    lab
}

/// Starts a roll that lingers in its first drain, and interrupts it there once `before` has run.
fn interrupted(lab: &Lab, path: &Path, before: impl FnOnce()) -> Running {
    let args = format!("kops-rolling-update --yes {} --post-drain-delay=4m", SHORT_DELAYS[0]);
    let run = kubectl(lab, &args).with(FILE, path).start();
    lab.wait_until("the cordon's span is flushed", Lab::TIMEOUT, || holds(path, "cordon"));
    before();
    interrupt(&run);
    run
}

#[test]
fn a_second_interrupt_still_ends_the_trace() {
    let lab = &outdated_lab();
    let path = lab.home().join("cut.otel");
    let run = interrupted(lab, &path, || lab.front().set_api(ApiState::Hang));
    lab.wait_until("it begins to stop", Lab::TIMEOUT, || run.so_far("stderr").contains("Stopping"));
    // Signals that come together count as one.
    sleep(Duration::from_millis(600));
    interrupt(&run);
    run.wait().exits(3).says("Stopped at once");
    let spans = read(&path);
    assert!(spans.iter().any(|span| span.attributes.contains_key("unfinished")));
    assert_eq!(named(&spans, "drain").len(), 1);
}

#[test]
fn an_interrupted_drain_is_in_the_trace() {
    let lab = &outdated_lab();
    let path = lab.home().join("stopped.otel");
    interrupted(lab, &path, || {}).wait().exits(3);
    let spans = read(&path);
    assert_eq!(named(&spans, "drain")[0].error.as_deref(), Some("the roll ended before the drain did"));
    assert_eq!(spans.last().unwrap().error.as_deref(), Some("exit code 3"));
}

#[test]
fn each_node_has_a_drain_with_its_steps_and_their_requests() {
    let lab = &outdated_lab();
    let path = lab.home().join("roll.otel");
    let hook = format!("test -z \"${FILE}\" # hunter2");
    let mut command = roll(lab, "-o json").with(FILE, &path).with("AWS_SESSION_TOKEN", "hunter2");
    command.args(["--before-drain", &hook]);
    let old = instances_with_event(&command.run().exits(0), "terminated");
    let spans = read(&path);
    let children = |of: &Span| spans.iter().filter(|span| span.parent == of.id).collect::<Vec<_>>();
    let drains = named(&spans, "drain");
    assert_eq!(old.len(), 2);
    assert_eq!(sorted(drains.iter().map(|drain| &drain.attributes["instance"])), old);
    for drain in drains {
        assert_eq!((&drain.error, &*drain.attributes["group"]), (&None, "nodes"));
        assert_eq!(children(drain)[0].name, "cordon");
        let mut ends = named(&spans, "terminate").into_iter();
        let end = ends.find(|end| end.attributes["node"] == drain.attributes["node"]).unwrap();
        assert!(drain.end <= end.start);
        assert!(children(end).iter().any(|call| call.name.contains(":TerminateInstance")), "{spans:#?}");
    }
    assert!(children(named(&spans, "evict")[0]).iter().any(|call| call.name.ends_with("/eviction")));
    assert!(named(&spans, "local store").iter().any(|span| span.attributes["step"].ends_with("/config")));
    assert_eq!(named(&spans, "before drain").len(), 2);
    let root = spans.last().unwrap();
    assert_eq!((&*root.name, &root.error), ("kubectl-kops_rolling_update", &None));
    assert!(!holds(&path, "hunter2") && !holds(&path, "AKIALAB"));
}

#[test]
fn the_first_variable_that_is_set_names_the_place_and_without_one_nothing_is_written() {
    let account = Account::new();
    let variables = ["TRACES_FILE", "FILE", "TRACES_DIR", "DIR"];
    for first in 0..=variables.len() {
        let folder = TempDir::new().unwrap();
        let mut command = account.preview("").with("HOME", folder.path()).with("TMPDIR", folder.path());
        command.current_dir(&folder);
        for (index, name) in variables.iter().enumerate() {
            command.env(format!("OTEL_EXPORTER_OTLP_{name}"), if index < first { "" } else { name });
        }
        let run = command.start();
        let id = run.child.id();
        run.wait().exits(0);
        assert_eq!(entries(folder.path()), Vec::from_iter(variables.get(first).copied()));
        let Some(name) = variables.get(first) else { continue };
        let mut path = folder.path().join(name);
        if name.ends_with("DIR") {
            let file = entries(&path).remove(0);
            let time = file.strip_prefix(&format!("kubectl-kops_rolling_update-{id}-")).unwrap();
            time.strip_suffix(".otel").unwrap().parse::<jiff::Timestamp>().unwrap();
            path.push(file);
        }
        assert!(!named(&read(&path), "s3:GetObject").is_empty());
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_failure_is_traced_without_secrets_over_an_old_file() {
    let account = Account::new();
    let path = account.write("old.otel", &"old".repeat(100_000));
    account.aws.with(|world| world.faults.denied = ["ec2:DescribeInstances".to_owned()].into());
    let server = account.aws.url().replace("://", "://me:hunter2@");
    let args = format!("kops-validate -v 2 --token hunter2 --server {server}");
    account.kubectl(&args).with(FILE, &path).run().exits(2);
    let spans = read(&path);
    assert!(named(&spans, "ec2:DescribeInstances")[0].error.as_ref().unwrap().starts_with("HTTP 403"));
    assert!(!named(&spans, "GET /api/v1/nodes").is_empty() && !holds(&path, "hunter2"), "{spans:#?}");
    assert_eq!(spans.last().unwrap().error.as_deref(), Some("exit code 2"));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_place_that_cannot_be_written_stops_the_command_before_any_call() {
    let account = Account::new();
    let path = account.write("file", "").join("below");
    for variable in [FILE, "OTEL_EXPORTER_OTLP_DIR"] {
        account.preview("").with(variable, &path).run().exits(2).says(variable).says("file/below");
    }
    assert!(account.take_calls().is_empty());
}

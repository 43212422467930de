//! The text that says why the Kubernetes API is down.

use std::collections::BTreeMap;

use kops_health::diagnosis::{Diagnosis, Machine};
use kops_model::duration;

use crate::{table, terminal::one_line};

/// The machines, their errors, the likely cause and the next commands.
pub fn render(diagnosis: &Diagnosis) -> String {
    let row = |machine: &Machine| {
        let age = machine
            .launched
            .map(|at| duration::show_measured_with_days(duration::since(at, diagnosis.taken)));
        let absent = if machine.instance.is_some() { "unknown" } else { "-" };
        vec![
            machine.group.to_string(),
            machine.instance.as_ref().map_or("-".into(), ToString::to_string),
            machine.state.into(),
            age.unwrap_or("-".into()),
            machine.load_balancer.unwrap_or(absent).into(),
            machine.etcd_volumes.unwrap_or(absent).into(),
        ]
    };
    let mut text =
        "The Kubernetes API is down or out of reach. The cloud shows this control plane:\n\n".to_owned();
    text += &table::render(
        &["GROUP", "INSTANCE", "STATE", "AGE", "BALANCER", "ETCD VOLUMES"],
        diagnosis.machines.iter().map(row),
    );
    let launch_errors =
        diagnosis.machines.iter().filter_map(|it| Some((&it.group, it.launch_error.as_ref()?)));
    for (group, error) in BTreeMap::from_iter(launch_errors) {
        text += &format!("\n{}\n", one_line(&format!("The latest launch in {group} failed: {error}")));
    }
    for machine in diagnosis.machines.iter().filter(|machine| !machine.console.is_empty()) {
        text.extend(
            machine.instance.iter().map(|id| format!("\nFrom the console of {}:\n", one_line(id.as_str()))),
        );
        text.extend(machine.console.iter().map(|line| format!("  | {}\n", one_line(line))));
    }
    text += &table::skipped(&diagnosis.skipped);
    text += &format!("\nLikely cause: {}\nNext:\n", one_line(&diagnosis.explanation));
    text.extend(diagnosis.next.iter().map(|command| format!("  {}\n", one_line(command))));
    text
}

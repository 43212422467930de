//! `migrate --rollback`: prints the state of the saved manifests, and with `--yes` restores them.

use std::{collections::BTreeSet, time::Duration};

use kops_cli::{Error, Exit, table, terminal};
use kops_model::GroupName;
use tokio::time::timeout;

use super::{
    flags::Flags,
    interrupt::{self, Interrupt, Interrupts},
    roll::Event,
    rollback::{Rollback, RollbackRunner, RollbackStatus},
    side_effects::SideEffects,
    stranded,
};
use crate::sources::Sources;

/// How long reading the members' health may take.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn run(
    flags: &Flags,
    sources: &Sources,
    interrupts: &Interrupts,
    side_effects: &SideEffects,
) -> Result<Exit, Error> {
    let policy = flags.waits.policy();
    let runner = RollbackRunner { cluster: sources, policy: &policy, interrupts, side_effects, emit: &show };
    let mut rollback = side_effects.run_interruptible(interrupts, runner.read()).await?;
    let interrupt = if flags.yes { runner.restore(&mut rollback).await? } else { None };
    if rollback.errors.is_empty() || !rollback.manifests.is_empty() {
        flags.output.print(&rollback, || render(&rollback, &sources.specs.cluster.name, flags.yes))?;
    }
    let stranded = match interrupt {
        Some(_) => Vec::new(),
        None => stranded_members(&rollback, sources, interrupts).await,
    };
    if flags.yes {
        exit_after_restore(&rollback, stranded, interrupt)
    } else {
        exit_after_preview(&rollback, &stranded, flags.exit_code)
    }
}

fn exit_after_preview(rollback: &Rollback, stranded: &[String], exit_code: bool) -> Result<Exit, Error> {
    stranded.iter().for_each(|problem| warn(problem));
    if !rollback.errors.is_empty() {
        return Err(Error::new(Exit::Unknown, rollback.errors.join("\n")));
    }
    let has_work = !groups_in(rollback, RollbackStatus::Migrated).is_empty() || !stranded.is_empty();
    Ok(if exit_code && has_work { Exit::No } else { Exit::Yes })
}

fn exit_after_restore(
    rollback: &Rollback,
    stranded: Vec<String>,
    interrupt: Option<Interrupt>,
) -> Result<Exit, Error> {
    let mut problems = [rollback.errors.clone(), stranded].concat();
    for entry in rollback.manifests.iter().filter(|entry| entry.state == RollbackStatus::Rewritten) {
        let url = &entry.url;
        problems.push(format!("refusing to overwrite {url}, which has been rewritten since it was migrated"));
    }
    if let Some(interrupt) = interrupt {
        problems.push(format!("{}; run it again to restore the rest", interrupt::describe(interrupt)));
    }
    if problems.is_empty() {
        return Ok(Exit::Yes);
    }
    let exit = if interrupt == Some(Interrupt::Stopped) { Exit::Stopped } else { Exit::No };
    Err(Error::new(exit, problems.join("\n")))
}

fn show(event: Event) {
    match event {
        Event::Waiting { message, .. } => terminal::log(&format!("waiting for {message}")),
        Event::Warning { message } => warn(&message),
        _ => {}
    }
}

fn warn(message: &str) {
    terminal::say(&format!("Warning: {message}"));
}

/// One problem for each member that an earlier rollback or revert left down. The store alone is enough for a
/// rollback, so a member whose health is unknown gets only a warning.
async fn stranded_members(rollback: &Rollback, sources: &Sources, interrupts: &Interrupts) -> Vec<String> {
    let entries = &rollback.manifests;
    let has_only_originals = |group: &&GroupName| {
        entries.iter().all(|entry| entry.group != **group || entry.state == RollbackStatus::Original)
    };
    let unverified = entries.iter().filter(|entry| !entry.saved.verified).map(|entry| &entry.group);
    let restored: BTreeSet<_> = unverified.filter(has_only_originals).collect();
    if restored.is_empty() {
        return Vec::new();
    }
    let reading = match interrupts.race(timeout(READ_TIMEOUT, sources.read())).await {
        Ok(Ok(Ok(reading))) => Some(reading),
        _ => None,
    };
    let mut problems = Vec::new();
    for group in restored {
        let remedy = stranded::remedy(&sources.specs.cluster.name, group);
        match reading.as_ref().and_then(|reading| stranded::is_stranded(reading, group)) {
            Some(true) => problems.push(format!("the etcd member of {group} is not serving: {remedy}")),
            Some(false) => {}
            None => warn(&format!(
                "whether the etcd member of {group} serves cannot be seen. If it does not: {remedy}"
            )),
        }
    }
    problems
}

/// The groups that have a manifest in `state`, sorted.
fn groups_in(rollback: &Rollback, state: RollbackStatus) -> Vec<&str> {
    let entries = rollback.manifests.iter().filter(|entry| entry.state == state);
    Vec::from_iter(entries.map(|entry| entry.group.as_str()).collect::<BTreeSet<_>>())
}

fn render(rollback: &Rollback, cluster: &str, yes: bool) -> String {
    if rollback.manifests.is_empty() {
        return "No originals are saved, so there is nothing to roll back.\n".into();
    }
    let rows = rollback.manifests.iter().map(|entry| {
        vec![entry.group.to_string(), format!("{:?}", entry.state).to_lowercase(), entry.url.clone()]
    });
    let restored = groups_in(rollback, RollbackStatus::Restored).join(",");
    let has_migrated = !groups_in(rollback, RollbackStatus::Migrated).is_empty();
    let closing = if !restored.is_empty() {
        format!(
            "\nA node loads its manifests when it boots. Reboot or replace those that need the originals:\n  \
             kubectl kops-rolling-update --name {cluster} --instance-group {restored} --force --yes\n\
             If the API is down, name one broken group at a time and add --cloudonly.\n"
        )
    } else if has_migrated && !yes {
        "\nMust specify --yes to roll back.\n".into()
    } else if has_migrated || !rollback.errors.is_empty() {
        "\nNo manifest was seen to be restored.\n".into()
    } else {
        "\nThere is nothing to restore.\n".into()
    };
    table::render(&["GROUP", "STATE", "MANIFEST"], rows) + &closing
}

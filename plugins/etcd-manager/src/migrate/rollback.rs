//! `migrate --rollback`: restores the saved originals.
//!
//! It takes the roll's lock, so as not to change manifests under a run that is about to boot a node with
//! them. It is also the way out when etcd has taken the API down, so where there is no lock to be had,
//! the state store alone is enough.

use std::time::Duration;

use jiff::Timestamp;
use kops_cli::{Error, Exit, table, terminal};
use kops_model::{Fault, FaultKind, GroupName};
use kops_roll::{
    HeldLock,
    event::{Event, Subject},
    world::{Answer, Hook, Leases, Operator},
};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::{
    Flags,
    limit::{Cut, Limit},
    lock::{self, NotLocked},
    saved::Saved,
};
use crate::sources::Sources;

/// How long the API gets to show that it is there.
const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// Long enough to take the lock over from a run that has died.
const LOCK_WAIT: Duration = Duration::from_secs(45);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum State {
    /// It is the original already.
    Original,
    /// It is ours, and `--yes` would restore it.
    Migrated,
    Restored,
    /// kOps or someone else has changed it since, so it is not ours to overwrite.
    Rewritten,
    Failed,
}

#[derive(Serialize)]
struct Entry {
    group: GroupName,
    url: String,
    state: State,
    #[serde(skip)]
    saved: Saved,
}

#[derive(Serialize)]
struct Rollback {
    manifests: Vec<Entry>,
    #[serde(skip)]
    faults: Vec<String>,
}

pub(super) async fn run(flags: &Flags, sources: &Sources, limit: &Limit) -> Result<Exit, Error> {
    let mut rollback = limit.read(Rollback::read(sources)).await?;
    let mut cut = None;
    if flags.yes && rollback.groups(State::Migrated).is_some() {
        cut = rollback.restore_under_lock(flags, sources, limit).await?;
    }
    if rollback.faults.is_empty() || !rollback.manifests.is_empty() {
        flags.output.print(&rollback, || rollback.render(&sources.specs.cluster.name, flags.yes))?;
    }
    let mut problems = rollback.faults.clone();
    if flags.yes {
        problems.extend(rollback.manifests.iter().filter(|entry| entry.state == State::Rewritten).map(
            |entry| {
                format!("refusing to overwrite {}, which has been rewritten since it was migrated", entry.url)
            },
        ));
    }
    problems.extend(cut.map(|cut| format!("{cut}; run it again to restore the rest")));
    match cut {
        Some(Cut::Stopped) => Err(Error::new(Exit::Stopped, problems.join("\n"))),
        _ if !problems.is_empty() => {
            Err(Error::new(if flags.yes { Exit::No } else { Exit::Unknown }, problems.join("\n")))
        }
        _ if flags.exit_code && rollback.groups(State::Migrated).is_some() => Ok(Exit::No),
        _ => Ok(Exit::Yes),
    }
}

async fn state_of(saved: &Saved, sources: &Sources) -> Result<State, Fault> {
    match sources.store.read_url(&saved.url).await? {
        Some(bytes) if bytes == saved.original.as_bytes() => return Ok(State::Original),
        Some(bytes) if bytes == saved.migrated.as_bytes() => {}
        _ => return Ok(State::Rewritten),
    }
    if let Ok(Some(why)) = sources.store.why_acl_unknown(&saved.url).await {
        terminal::say(&format!(
            "Warning: {why}; it gets the bucket's default unless KOPS_STATE_S3_ACL is set"
        ));
    }
    Ok(State::Migrated)
}

/// Logs the wait for the lock. A rollback has no other events, and no hooks.
struct LockLog;

impl Operator for LockLog {
    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn emit(&self, event: Event) {
        match event {
            Event::Waiting { message, .. } => terminal::log(&format!("waiting for {message}")),
            Event::Warning { message } => terminal::say(&format!("Warning: {message}")),
            _ => {}
        }
    }

    async fn stopped(&self) {
        std::future::pending().await
    }

    async fn run_hook(&self, _: Hook, _: &Subject) -> Result<(), String> {
        Ok(())
    }

    async fn ask(&self) -> Answer {
        Answer::No
    }
}

impl Rollback {
    /// In an outage every manifest that can be restored helps, so one that cannot be read stops no other.
    async fn read(sources: &Sources) -> Result<Self, Error> {
        let (mut manifests, mut faults) = (Vec::new(), Vec::new());
        for saved in Saved::each(sources).await? {
            let Ok(saved) = saved.map_err(|fault| faults.push(fault.to_string())) else { continue };
            let state = state_of(&saved, sources).await.unwrap_or_else(|fault| {
                faults.push(fault.to_string());
                State::Failed
            });
            manifests.push(Entry { group: saved.group.clone(), url: saved.url.clone(), state, saved });
        }
        Ok(Self { manifests, faults })
    }

    /// Says what cut it short, if anything did. Fails if a live run holds the lock.
    async fn restore_under_lock(
        &mut self,
        flags: &Flags,
        sources: &Sources,
        limit: &Limit,
    ) -> Result<Option<Cut>, Error> {
        let why_no_lock = match limit.read(async { Ok(timeout(FIRST_ANSWER, sources.lease()).await) }).await?
        {
            Ok(Ok(_)) => {
                let give_up = limit.run(sleep(LOCK_WAIT));
                let restore = async |lock: &HeldLock| self.restore(sources, Some(lock), limit).await;
                match lock::locked(sources, &LockLog, &flags.waits.policy(), give_up, restore).await {
                    Ok(cut) => return Ok(cut),
                    Err(NotLocked::GaveUp(Err(cut))) => return Ok(Some(cut)),
                    Err(NotLocked::Fault(fault)) if fault.kind == FaultKind::Conflict => {
                        return Err(Error::new(
                            Exit::No,
                            format!("{fault}; stop that run first. Nothing was changed"),
                        ));
                    }
                    Err(NotLocked::Fault(fault)) => fault.to_string(),
                    Err(NotLocked::GaveUp(Ok(()))) => "it could not be taken in time".into(),
                }
            }
            Ok(Err(fault)) => fault.to_string(),
            Err(_) => "the Kubernetes API did not answer".into(),
        };
        terminal::say(&format!("Warning: going on without the roll's lock: {why_no_lock}"));
        Ok(self.restore(sources, None, limit).await)
    }

    async fn restore(
        &mut self,
        sources: &Sources,
        lock: Option<&HeldLock<'_>>,
        limit: &Limit,
    ) -> Option<Cut> {
        for entry in self.manifests.iter_mut().filter(|entry| entry.state == State::Migrated) {
            if let Some(cut) = limit.cut() {
                return Some(cut);
            }
            entry.state = match limit.run(lock::write(lock, entry.saved.restore(sources))).await {
                Ok(Ok(())) => State::Restored,
                Ok(Err(fault)) if fault.kind == FaultKind::Conflict => State::Rewritten,
                Ok(Err(fault)) => {
                    self.faults.push(fault.to_string());
                    State::Failed
                }
                Err(cut) => {
                    self.faults.push(format!("the write of {} may or may not have been applied", entry.url));
                    entry.state = State::Failed;
                    return Some(cut);
                }
            };
        }
        None
    }

    fn groups(&self, state: State) -> Option<String> {
        let mut groups: Vec<_> = self
            .manifests
            .iter()
            .filter(|entry| entry.state == state)
            .map(|entry| entry.group.as_str())
            .collect();
        groups.sort_unstable();
        groups.dedup();
        (!groups.is_empty()).then(|| groups.join(","))
    }

    fn render(&self, cluster: &str, yes: bool) -> String {
        if self.manifests.is_empty() {
            return "No originals are saved, so there is nothing to roll back.\n".into();
        }
        let rows = self.manifests.iter().map(|entry| {
            vec![entry.group.to_string(), format!("{:?}", entry.state).to_lowercase(), entry.url.clone()]
        });
        let closing = match (self.groups(State::Restored), self.groups(State::Migrated)) {
            (Some(groups), _) => format!(
                "\nA node loads its manifests when it boots. Reboot or replace those that need the originals:\n  \
                 kubectl kops-rolling-update --name {cluster} --instance-group {groups} --force --yes\n\
                 If the API is down, name one broken group at a time and add --cloudonly.\n"
            ),
            (None, Some(_)) if yes => "\nNo manifest was seen to be restored.\n".into(),
            (None, Some(_)) => "\nMust specify --yes to roll back.\n".into(),
            (None, None) if !self.faults.is_empty() => "\nNo manifest was seen to be restored.\n".into(),
            (None, None) => "\nThere is nothing to restore.\n".into(),
        };
        table::render(&["GROUP", "STATE", "MANIFEST"], rows) + &closing
    }
}

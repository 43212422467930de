//! `migrate --rollback`: restores the saved originals.
//!
//! It takes the roll's lock, so as not to change manifests under a run that is about to boot a node with
//! them. It is also the way out when etcd has taken the API down, so where there is no lock to be had,
//! the state store alone is enough.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kops_cli::{Error, Exit, table, terminal};
use kops_model::{Fault, FaultKind, GroupName};
use kops_roll::{
    HeldLock,
    event::{Event, Subject},
    world::{Answer, Hook, Operator},
};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::{
    Flags,
    limit::{Cut, Limit},
    lock::{self, NotLocked},
    saved::Saved,
    unfinished,
};
use crate::sources::Sources;

/// How long logging in and finding an address that answers may take.
const CONNECT: Duration = Duration::from_mins(1);
/// How long the API then gets to show that it is there, at each of two tries.
const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// Long enough to take the lock over from a run that has died.
const LOCK_WAIT: Duration = Duration::from_secs(45);
/// How long a look at the members may take.
const LOOK: Duration = Duration::from_secs(30);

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
    let stranded = if cut.is_none() { rollback.stranded_members(sources, limit).await } else { Vec::new() };
    if flags.yes {
        problems.extend(stranded.iter().cloned());
    } else {
        stranded.iter().for_each(|problem| terminal::say(&format!("Warning: {problem}")));
    }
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
        _ if flags.exit_code && (rollback.groups(State::Migrated).is_some() || !stranded.is_empty()) => {
            Ok(Exit::No)
        }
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

/// Reads the lock, or says why it is out of reach. A slow login or one lost answer must not pass for an
/// outage, since the rollback would then write beside a live run.
async fn reach_lock<Client: Copy, Lease>(
    connect: impl Future<Output = Result<Client, Fault>>,
    read: impl AsyncFn(Client) -> Result<Lease, Fault>,
) -> Result<Lease, String> {
    let silent = |_| "the Kubernetes API did not answer".to_owned();
    let client = timeout(CONNECT, connect).await.map_err(silent)?.map_err(|fault| fault.to_string())?;
    if let Ok(Ok(lease)) = timeout(FIRST_ANSWER, read(client)).await {
        return Ok(lease);
    }
    timeout(FIRST_ANSWER, read(client)).await.map_err(silent)?.map_err(|fault| fault.to_string())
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

    /// One problem for each member that an earlier undo left down. The store alone is enough for a rollback,
    /// so a member that cannot be seen gets only a warning.
    async fn stranded_members(&self, sources: &Sources, limit: &Limit) -> Vec<String> {
        let all_original = |group: &&GroupName| {
            self.manifests.iter().all(|entry| entry.group != **group || entry.state == State::Original)
        };
        let unproven = self.manifests.iter().filter(|entry| !entry.saved.proven);
        let undone: BTreeSet<_> = unproven.map(|entry| &entry.group).filter(all_original).collect();
        if undone.is_empty() {
            return Vec::new();
        }
        let view = match limit.run(timeout(LOOK, sources.look())).await {
            Ok(Ok(Ok(view))) => Some(view),
            _ => None,
        };
        let mut problems = Vec::new();
        for group in undone {
            let remedy = unfinished::remedy(&sources.specs.cluster.name, group);
            match view.as_ref().and_then(|view| unfinished::is_stranded(view, group)) {
                Some(true) => problems.push(format!("the etcd member of {group} is not serving: {remedy}")),
                Some(false) => {}
                None => terminal::say(&format!(
                    "Warning: whether the etcd member of {group} serves cannot be seen. If it does not: {remedy}"
                )),
            }
        }
        problems
    }

    /// Says what cut it short, if anything did. Fails if a live run holds the lock.
    async fn restore_under_lock(
        &mut self,
        flags: &Flags,
        sources: &Sources,
        limit: &Limit,
    ) -> Result<Option<Cut>, Error> {
        let reach = reach_lock(sources.connection.client(), async |client| client.lease().await);
        let why_no_lock = match limit.read(async { Ok(reach.await) }).await? {
            Ok(_) => {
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
            Err(why) => why,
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

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::pending};

    use super::*;

    /// Whether the lock is reached after a login of this length, if so many reads get no answer.
    async fn reaches_lock(login: Duration, lost_reads: u32) -> bool {
        let reads = Cell::new(0);
        let connect = async {
            sleep(login).await;
            Ok(())
        };
        let read =
            async |()| if reads.replace(reads.get() + 1) < lost_reads { pending().await } else { Ok(()) };
        reach_lock(connect, read).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_login_and_one_lost_answer_are_no_outage() {
        assert!(reaches_lock(Duration::from_secs(40), 1).await);
        assert!(!reaches_lock(Duration::ZERO, 2).await);
        assert!(!reaches_lock(Duration::from_hours(1), 0).await);
    }
}

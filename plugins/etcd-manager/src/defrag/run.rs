//! `defrag --yes`: one member at a time, each only while all serve.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kops_cli::{Error, Exit, Stop, terminal};
use kops_etcd::survey::Survey;
use kops_model::{Fault, FaultKind, duration, size, snapshot::Snapshot, spec::EtcdCluster};
use kops_retry::Backoff;
use kops_roll::{HeldLock, Leases, Policy, event::Event};
use tokio::time::{Instant, sleep};

use super::{Etcd, etcd_overview, members, read};
use crate::{
    lock::{LockError, with_lock},
    sources::Sources,
};

/// How long a member and its API server may take to serve again after their turn.
const RECOVERY_TIMEOUT: Duration = Duration::from_mins(2);
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

fn stopped() -> Error {
    Error::new(Exit::Stopped, "stopped between two members; running it again starts over")
}

/// Defragments `clusters`, of which `main` must be the first. Returns how each was left.
pub(super) async fn all(
    sources: &Sources,
    clusters: &[&EtcdCluster],
    survey: &Survey,
    stop: &Stop,
) -> Result<Vec<Etcd>, Error> {
    let (mut done, mut rest) = (Vec::new(), clusters);
    // The lock is a Lease in `main`. While that is full nobody can take or renew it, so no roll can run either.
    if let [main, others @ ..] = clusters
        && main.name == "main"
        && !survey.alarms("main").is_empty()
    {
        require_no_live_holder(sources).await?;
        terminal::log("etcd main is full and cannot store the lock, so it is defragmented without it");
        done.push(Run { sources, etcd: main, lock: None, stop }.defragment().await?);
        rest = others;
    }
    if rest.is_empty() {
        return Ok(done);
    }
    let policy = Policy { holder: kops_cli::name_of_this_run(), ..Policy::default() };
    let tell = |event| {
        if let Event::Waiting { message, .. } = &event {
            terminal::log(&format!("Waiting for {message}"));
        } else if let Event::Warning { message } = &event {
            terminal::log(&format!("Warning: {message}"));
        }
    };
    let work = async |lock: &HeldLock| {
        for etcd in rest {
            done.push(Run { sources, etcd, lock: Some(lock), stop }.defragment().await?);
        }
        Ok(done)
    };
    match with_lock(sources, &policy, tell, stop.requested(), work).await {
        Ok(result) => result,
        Err(LockError::GaveUp(())) => Err(stopped()),
        Err(LockError::Fault(fault)) if fault.kind == FaultKind::Conflict => Err(failed(fault)),
        Err(LockError::Fault(fault)) => Err(fault.into()),
    }
}

/// A roll goes on writing for a few seconds after its last renewal.
async fn require_no_live_holder(sources: &Sources) -> Result<(), Error> {
    if let Some(lease) = sources.lease().await?
        && let (Some(holder), Some(renewed)) = (&lease.holder, lease.renewed)
        && duration::since(renewed, Timestamp::now()).as_secs() < lease.seconds.into()
    {
        let message = format!(
            "another roll holds the lock: {holder}; it cannot renew it, so try again in {}s",
            lease.seconds
        );
        return Err(Error::new(Exit::No, message));
    }
    Ok(())
}

/// The defragmentation of one etcd cluster.
struct Run<'a> {
    sources: &'a Sources,
    etcd: &'a EtcdCluster,
    lock: Option<&'a HeldLock<'a>>,
    stop: &'a Stop,
}

impl Run<'_> {
    async fn defragment(&self) -> Result<Etcd, Error> {
        let (connection, name) = (&self.sources.connection, &self.etcd.name);
        let (api, access) = (connection.client().await?, connection.etcd_access().await);
        let mut done = BTreeSet::new();
        loop {
            // The leader may have changed, so the order is found anew for each turn.
            let (snapshot, survey) = self.wait_until_all_serve().await?;
            let members = members::in_order(self.etcd, &snapshot, &survey)?;
            let alarms = survey.alarms(name);
            if let Some((member, status)) = members.iter().find(|(member, _)| !done.contains(&member.group)) {
                self.check_may_go_on(!alarms.is_empty()).await?;
                let client = access.client(api, member)?;
                terminal::log(&format!(
                    "Defragmenting etcd {name} on {}, which has {}",
                    member.node,
                    size::show(status.db_bytes)
                ));
                // The API server compacts only after a write of its own, so it has not since the alarm.
                if !alarms.is_empty() {
                    client.compact(status.revision).await.map_err(failed)?;
                }
                client.defragment().await.map_err(failed)?;
                done.insert(member.group.clone());
                continue;
            }
            if alarms.is_empty() {
                return etcd_overview(self.etcd, &snapshot, &survey);
            }
            members::require_room(&members)?;
            for alarm in alarms {
                access.client(api, members[0].0)?.clear(alarm).await.map_err(failed)?;
            }
            terminal::log(&format!("Cleared the alarm of etcd {name}"));
            return self.confirm_no_alarm().await;
        }
    }

    async fn check_may_go_on(&self, is_full: bool) -> Result<(), Error> {
        match self.lock {
            _ if self.stop.is_requested() => Err(stopped()),
            // A defragmentation outlasts the deadline of a write, so the lock is only checked before it.
            // The last one may have held up its renewal.
            Some(lock) => {
                let backoff = Backoff::new(POLL_INTERVAL, POLL_INTERVAL).within(RENEWAL_TIMEOUT);
                let is_late = |fault: &Fault| fault.kind == FaultKind::Transient;
                backoff.retry(|| lock.write(async { Ok(()) }), is_late).await.map_err(failed)
            }
            None if is_full => Ok(()),
            None => Err(Error::new(
                Exit::No,
                "someone has cleared the alarm, so a roll may be running; run this again",
            )),
        }
    }

    async fn confirm_no_alarm(&self) -> Result<Etcd, Error> {
        // A follower may take a moment to hear of it.
        sleep(POLL_INTERVAL).await;
        let (snapshot, survey) = self.wait_until_all_serve().await?;
        let left = etcd_overview(self.etcd, &snapshot, &survey)?;
        if left.full {
            return Err(Error::new(
                Exit::No,
                format!("etcd {} has raised its alarm again; find what fills it", left.name),
            ));
        }
        Ok(left)
    }

    async fn wait_until_all_serve(&self) -> Result<(Snapshot, Survey), Error> {
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        let mut last_told = String::new();
        loop {
            let look = async {
                let (snapshot, survey) = read(self.sources).await?;
                members::in_order(self.etcd, &snapshot, &survey)?;
                Ok::<_, Error>((snapshot, survey))
            };
            let why = tokio::select! {
                () = self.stop.requested() => return Err(stopped()),
                result = look => match result {
                    Ok(found) => return Ok(found),
                    Err(error) => error.message,
                },
            };
            if Instant::now() >= deadline {
                let message = format!(
                    "no further member was defragmented, since after {} {why}",
                    duration::show(RECOVERY_TIMEOUT)
                );
                return Err(Error::new(Exit::No, message));
            }
            if why != last_told {
                terminal::log(&format!("Waiting, since {why}"));
            }
            last_told = why;
            sleep(POLL_INTERVAL).await;
        }
    }
}

fn failed(fault: Fault) -> Error {
    Error::new(Exit::No, fault)
}

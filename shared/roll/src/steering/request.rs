//! Asks the running roll, from any machine, to pause, to go on or to stop.
//!
//! The request is an annotation on the Lease. It makes the holder's next renewal fail with a conflict, so
//! the holder reads the Lease again and finds it. A renewal that keeps the request proves that it was seen.

use std::time::Duration;

use jiff::Timestamp;
use kops_model::{Fault, FaultKind, duration, lease::AnnotatedLease};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{Progress, Task};
use crate::{clients::Leases, lock::TAKEOVER};

const VERSION: u32 = 1;
const MAX_SENDS: usize = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long an interrupted roll gets to clean up and release the lock.
const CLEANUP_TIMEOUT: Duration = Duration::from_mins(2);

/// What an operator can ask of a running roll.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Ask {
    /// Finish what is in flight, and then wait.
    Pause,
    /// Withdraw a pause. This is never stored.
    Resume,
    /// Finish what is in flight, and then end.
    Stop,
    /// End at once, so that a rollback can have the lock.
    Interrupt,
}

/// What an operator has asked, and who.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Request {
    #[serde(skip_serializing)]
    version: u32,
    /// What was asked.
    pub ask: Ask,
    /// Who asked.
    pub by: String,
    /// When.
    pub at: Timestamp,
}

/// Why a request did not reach a roll.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// Nobody holds the lock.
    #[error("no roll is running")]
    NotRunning,
    /// The holder does not look for requests.
    #[error(
        "{0} holds the lock and takes no requests: it is an abort, a rollback, an etcd migration or an older \
         release; interrupt that process instead"
    )]
    NotSteerable(String),
    /// An earlier request cannot be withdrawn.
    #[error("the roll is already stopping, as {0} asked")]
    AlreadyStopping(String),
    /// The holder has not renewed the lock since the request, which stays in the Lease.
    #[error("{0} holds the lock and has not answered in {limit}; it has probably died", limit = duration::show(TAKEOVER))]
    NoAnswer(String),
    /// The holder took an interrupt, and is still there.
    #[error("{0} was asked to end, and still holds the lock after {limit}", limit = duration::show(CLEANUP_TIMEOUT))]
    StillRunning(String),
    /// The Lease could not be read or written.
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl Request {
    /// A request that `by` makes at the time `at`.
    pub fn new(ask: Ask, by: String, at: Timestamp) -> Self {
        Self { version: VERSION, ask, by, at }
    }

    /// Reads the Lease's annotation. One that is damaged or of a later version counts as a pause, since
    /// whoever wrote it did not want the roll simply to go on.
    pub fn parse(text: &str) -> Self {
        let known = serde_json::from_str(text).ok().filter(|request: &Self| request.version == VERSION);
        known.unwrap_or_else(|| Self::new(Ask::Pause, "an unreadable request".into(), Timestamp::UNIX_EPOCH))
    }

    pub(crate) fn to_annotation(&self) -> Option<String> {
        let stored = serde_json::json!({"version": VERSION, "ask": self.ask, "by": self.by, "at": self.at});
        (self.ask != Ask::Resume).then(|| stored.to_string())
    }

    /// Fails if the roll that holds `lease` would not take this request.
    pub fn check(&self, lease: Option<&AnnotatedLease>) -> Result<(), RequestError> {
        let standing = lease.and_then(|lease| lease.request.as_deref()).map(Self::parse);
        let Some((lease, holder)) = lease.and_then(|it| Some((it, it.lease.holder.clone()?))) else {
            // A pause outlasts the run that it was meant for, and can then still be withdrawn.
            let withdraws = self.ask == Ask::Resume && standing.is_some();
            return if withdraws { Ok(()) } else { Err(RequestError::NotRunning) };
        };
        let progress = lease.progress.as_deref().and_then(Progress::parse);
        if !progress.is_some_and(|it| it.task == Task::Roll && it.result.is_none()) {
            return Err(RequestError::NotSteerable(holder));
        }
        match standing {
            Some(Self { ask: Ask::Interrupt, by, .. }) if self.ask != Ask::Interrupt => {
                Err(RequestError::AlreadyStopping(by))
            }
            Some(Self { ask: Ask::Stop, by, .. }) if matches!(self.ask, Ask::Pause | Ask::Resume) => {
                Err(RequestError::AlreadyStopping(by))
            }
            _ => Ok(()),
        }
    }
}

/// Puts `request` into the Lease, and waits until the roll has seen it. From then on the roll begins no
/// instance that the request forbids. After an interrupt, it waits until the roll has released the lock.
/// Returns the Lease as it was last read.
pub async fn send_request(leases: &impl Leases, request: &Request) -> Result<AnnotatedLease, RequestError> {
    // A run that takes over from a dead holder drops a stop that was sent to that one.
    for _ in 0..MAX_SENDS {
        let written = write(leases, request).await?;
        let found = wait_until_seen(leases, request, &written).await?;
        if found.lease.holder.is_none() || found.request == written.request {
            return Ok(found);
        }
    }
    Err(Fault::new(FaultKind::Conflict, "send the request", "other requests keep replacing it").into())
}

/// Returns the Lease once its holder has written it again, or is no longer the holder.
async fn wait_until_seen(
    leases: &impl Leases,
    request: &Request,
    written: &AnnotatedLease,
) -> Result<AnnotatedLease, RequestError> {
    let Some(holder) = written.lease.holder.clone() else { return Ok(written.clone()) };
    let began = Instant::now();
    let mut was_seen = false;
    loop {
        sleep(POLL_INTERVAL).await;
        let last_fault = match leases.annotated_lease().await {
            Ok(found) => {
                let found = found.unwrap_or_default();
                was_seen = found.lease.renewed != written.lease.renewed;
                let has_ended = found.lease.holder != written.lease.holder;
                if has_ended || was_seen && request.ask != Ask::Interrupt {
                    return Ok(found);
                }
                None
            }
            Err(fault) if fault.may_pass() => Some(fault),
            Err(fault) => return Err(fault.into()),
        };
        if began.elapsed() > if was_seen { CLEANUP_TIMEOUT } else { TAKEOVER } {
            return Err(match last_fault {
                Some(fault) => fault.into(),
                None if was_seen => RequestError::StillRunning(holder),
                None => RequestError::NoAnswer(holder),
            });
        }
    }
}

/// The holder writes the Lease every few seconds, so a conflict is ordinary.
async fn write(leases: &impl Leases, request: &Request) -> Result<AnnotatedLease, RequestError> {
    let attempt = || async {
        let found = leases.annotated_lease().await?;
        request.check(found.as_ref())?;
        let mut lease = found.unwrap_or_default();
        lease.request = request.to_annotation();
        Ok(leases.put_annotated_lease(&lease).await?)
    };
    let deadline = Instant::now() + TAKEOVER;
    let choose_pause = |error: &RequestError, _| {
        let may_pass = matches!(error, RequestError::Fault(fault) if fault.may_pass());
        (may_pass && Instant::now() < deadline).then_some(POLL_INTERVAL)
    };
    kops_retry::retry(attempt, choose_pause).await
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"ask":"stop","by":"me","at":"2026-01-02T03:04:05Z"}"#;

    #[test]
    fn version_1_is_read_and_written_whole() {
        let request = Request::parse(VERSION_1);
        assert_eq!((request.ask, request.by.as_str()), (Ask::Stop, "me"));
        assert_eq!(Request::parse(&request.to_annotation().unwrap()), request);
    }

    #[test]
    fn what_cannot_be_read_pauses_the_roll() {
        for text in [&VERSION_1.replace(":1,", ":2,"), &VERSION_1.replace("stop", "hurry"), "stop"] {
            assert_eq!(Request::parse(text).ask, Ask::Pause, "{text}");
        }
    }
}

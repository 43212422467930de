//! Runs a user's command, such as a hook, so that it cannot use the terminal or outlive the plugin's stop.

use std::{
    collections::BTreeSet,
    io,
    process::ExitStatus,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    process::{ChildStderr, ChildStdout, Command},
    runtime::Handle,
    time::{sleep, timeout},
};

/// The time between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);

/// The process groups that have not ended yet.
static RUNNING_GROUPS: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

fn running_groups() -> MutexGuard<'static, BTreeSet<u32>> {
    RUNNING_GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A running command and all that it starts. Dropping it does what [`Child::stop`] does, in the background.
#[derive(Debug)]
pub struct Child(Option<ProcessGroup>);

#[derive(Debug)]
struct ProcessGroup {
    leader: tokio::process::Child,
    id: u32,
}

impl Child {
    /// Starts `command` in a session of its own. It has no terminal there, so an attempt to open one
    /// fails at once. In our session that attempt would suspend it until its timeout.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        system::in_new_session(command);
        let leader = command.kill_on_drop(true).spawn()?;
        let id = leader.id().ok_or_else(|| io::Error::other("it has no process id"))?;
        running_groups().insert(id);
        Ok(Self(Some(ProcessGroup { leader, id })))
    }

    /// Takes its stdout and stderr, if they are piped.
    pub fn take_pipes(&mut self) -> (Option<ChildStdout>, Option<ChildStderr>) {
        match &mut self.0 {
            Some(group) => (group.leader.stdout.take(), group.leader.stderr.take()),
            None => (None, None),
        }
    }

    /// Waits for the command itself to exit. Processes that it left in the background keep running.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let group = self.0.as_mut().ok_or_else(|| io::Error::other("it has been stopped"))?;
        let status = group.leader.wait().await?;
        running_groups().remove(&group.id);
        Ok(status)
    }

    /// Sends SIGTERM to the command and what it started, and SIGKILL to what is left three seconds later.
    pub async fn stop(mut self) {
        if let Some(group) = self.0.take() {
            group.stop().await;
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let (Some(group), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(group.stop());
        }
    }
}

impl ProcessGroup {
    async fn stop(mut self) {
        if !running_groups().contains(&self.id) {
            return;
        }
        system::terminate(self.id);
        let ended = async {
            _ = self.leader.wait().await;
            while system::exists(self.id) {
                sleep(POLL).await;
            }
            running_groups().remove(&self.id);
        };
        _ = timeout(GRACE_PERIOD, ended).await;
    }
}

/// Sends SIGKILL to a group that has not ended, which is also how `stop` ends after the grace period.
impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let mut groups = running_groups();
        if groups.remove(&self.id) {
            system::kill(self.id);
        }
    }
}

/// Gives the commands that are being stopped the rest of their grace period, and kills any that remain.
pub(crate) async fn finish_all() {
    let ended = async {
        while !running_groups().is_empty() {
            sleep(POLL).await;
        }
    };
    _ = timeout(GRACE_PERIOD, ended).await;
    kill_all();
}

/// Kills every command that still runs.
pub(crate) fn kill_all() {
    std::mem::take(&mut *running_groups()).into_iter().for_each(system::kill);
}

#[cfg(unix)]
mod system {
    use rustix::process::{Pid, Signal, kill_process_group, setsid, test_kill_process_group};

    #[allow(unsafe_code, reason = "the standard library has no stable way to start a session")]
    pub(super) fn in_new_session(command: &mut super::Command) {
        // SAFETY: between fork and exec the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
    }

    fn pid(group: u32) -> Option<Pid> {
        Pid::from_raw(group.try_into().ok()?)
    }

    fn send(group: u32, signal: Signal) {
        if let Some(group) = pid(group) {
            _ = kill_process_group(group, signal);
        }
    }

    pub(super) fn terminate(group: u32) {
        send(group, Signal::TERM);
        // A suspended process handles no signal until it runs again.
        send(group, Signal::CONT);
    }

    pub(super) fn kill(group: u32) {
        send(group, Signal::KILL);
    }

    pub(super) fn exists(group: u32) -> bool {
        pid(group).is_some_and(|group| test_kill_process_group(group).is_ok())
    }
}

/// Without process groups, the command alone is killed when it is dropped.
#[cfg(not(unix))]
mod system {
    pub(super) fn in_new_session(_: &mut super::Command) {}

    pub(super) fn terminate(_: u32) {}

    pub(super) fn kill(_: u32) {}

    pub(super) fn exists(_: u32) -> bool {
        false
    }
}

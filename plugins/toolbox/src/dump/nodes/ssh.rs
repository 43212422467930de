//! Drives the user's own `ssh`, with one connection for each node.

use std::{process::Stdio, time::Duration};

use kops_cli::terminal::one_line;
use kops_model::duration;
use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    frames::{Frames, ScriptState},
    ssh_config::{self, Endpoint},
    targets::Target,
};
use crate::{dump::Dump, flags::Flags};

const BASTION_LOGIN_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) enum Failure {
    /// The script never started.
    NotStarted(String),
    /// The script started, and the connection ended before it had finished.
    Disconnected(String),
}

/// Why we stop reading from ssh before it has closed its output.
enum StopReading {
    /// A proxy of the user's may keep the pipes open after the script's end, so we do not wait for theirs.
    ScriptFinished,
    LoginTimedOut,
}

pub(super) struct Ssh {
    /// The one login to the bastion that carries every tunnel. Many logins at once would trip its
    /// `MaxStartups`, and tunnels do not count against `MaxSessions`.
    bastion: Option<Child>,
    folder: TempDir,
}

impl Ssh {
    pub(super) async fn prepare(
        flags: &Flags,
        targets: &[Target],
        cluster_bastion: Option<Endpoint>,
    ) -> Result<Self, String> {
        let mut bastion = flags.bastion.as_deref().and_then(Endpoint::parse);
        if bastion.is_none() && targets.iter().any(|target| target.running && !target.public) {
            bastion = cluster_bastion;
        }
        let folder = ssh_config::write(flags, targets, bastion.as_ref())
            .map_err(|error| format!("could not write a config for ssh: {error}"))?;
        let mut ssh = Self { bastion: None, folder };
        if let Some(bastion) = bastion {
            ssh.bastion = ssh.log_in(&bastion, BASTION_LOGIN_TIMEOUT.min(flags.timeout / 4)).await;
        }
        Ok(ssh)
    }

    /// A failure goes unreported: each node that needs the bastion tries it again, and records the cause.
    async fn log_in(&self, bastion: &Endpoint, login_timeout: Duration) -> Option<Child> {
        let mut command = self.command(Stdio::null);
        let mut child = command.args(["-o", "ControlMaster=yes", "-N", "--", &bastion.host]).spawn().ok()?;
        let socket_appears = async {
            while !self.folder.path().join("jump").exists() && matches!(child.try_wait(), Ok(None)) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        _ = timeout(login_timeout, socket_appears).await;
        Some(child)
    }

    fn command(&self, streams: fn() -> Stdio) -> Command {
        let mut command = Command::new("ssh");
        command.arg("-F").arg(self.folder.path().join("config")).kill_on_drop(true);
        command.stdin(streams()).stdout(streams()).stderr(streams());
        command
    }

    /// Runs the script on a node, and saves what it sends.
    pub(super) async fn collect(&self, dump: &Dump<'_>, target: &Target) -> Result<(), Failure> {
        let address = target.address.ok_or_else(|| Failure::NotStarted("it has no IP address".into()))?;
        let spawned = self.command(Stdio::piped).args(["--", &address.to_string(), "sh -s"]).spawn();
        let mut child =
            spawned.map_err(|error| Failure::NotStarted(format!("could not run ssh: {error}")))?;
        let (Some(mut stdin), Some(mut stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Failure::NotStarted("ssh has no pipes".into()));
        };
        let mut frames = Frames::new(dump.bundle, dump.flags, &target.folder);
        let script = frames.script();
        // The other half of the node's time is for the node proxy and the console.
        let login_timeout = dump.flags.node_dump_timeout / 2;
        let login_deadline = Instant::now() + login_timeout;
        let send = async move {
            _ = stdin.write_all(script.as_bytes()).await;
            Ok(())
        };
        let receive = async {
            let mut buffer = vec![0; 64 << 10];
            loop {
                let read = stdout.read(&mut buffer);
                let read = match frames.state {
                    ScriptState::NotStarted => {
                        timeout_at(login_deadline, read).await.map_err(|_| StopReading::LoginTimedOut)?
                    }
                    ScriptState::Running | ScriptState::Finished => read.await,
                };
                let Ok(count @ 1..) = read else { return Ok(()) };
                frames.feed(&buffer[..count]);
                if frames.state == ScriptState::Finished {
                    return Err(StopReading::ScriptFinished);
                }
            }
        };
        let why = match futures::try_join!(send, receive, async { Ok(read_stderr(stderr).await) }) {
            Err(StopReading::ScriptFinished) => return Ok(()),
            Err(StopReading::LoginTimedOut) => format!("no answer within {}", duration::show(login_timeout)),
            Ok(((), (), stderr)) => stderr,
        };
        if frames.state == ScriptState::NotStarted {
            return Err(Failure::NotStarted(format!("could not log in to {address}: {why}")));
        }
        Err(Failure::Disconnected(format!("the connection to {address} broke off: {why}")))
    }
}

/// The first lines that ssh wrote. The rest is drained, so that it never blocks.
async fn read_stderr(mut stderr: impl AsyncRead + Unpin) -> String {
    let mut output = Vec::new();
    _ = (&mut stderr).take(4096).read_to_end(&mut output).await;
    _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
    let output = String::from_utf8_lossy(&output).replace('\r', "");
    output.rsplit_once('\n').map_or("ssh gave no reason".into(), |(lines, _)| one_line(lines))
}

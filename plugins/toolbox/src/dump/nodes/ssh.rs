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
    frames::Frames,
    ssh_config::{self, Endpoint},
    targets::Target,
};
use crate::{dump::Dump, flags::Flags};

const BASTION_LOGIN: Duration = Duration::from_secs(15);

pub(super) enum Failure {
    /// The script never started.
    NoEntry(String),
    BrokeOff(String),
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
        found: Option<Endpoint>,
    ) -> Result<Self, String> {
        let needed = found.filter(|_| targets.iter().any(|target| target.running && !target.public));
        let bastion = flags.bastion.as_deref().and_then(Endpoint::parse).or(needed);
        let folder = ssh_config::write(flags, targets, bastion.as_ref())
            .map_err(|error| format!("could not write a config for ssh: {error}"))?;
        let mut ssh = Self { bastion: None, folder };
        if let Some(bastion) = bastion {
            ssh.bastion = ssh.log_in(&bastion, BASTION_LOGIN.min(flags.timeout / 4)).await;
        }
        Ok(ssh)
    }

    /// A failure goes unreported: each node that needs the bastion tries it again, and records the cause.
    async fn log_in(&self, bastion: &Endpoint, patience: Duration) -> Option<Child> {
        let mut command = self.command(Stdio::null);
        let mut child = command.args(["-o", "ControlMaster=yes", "-N", "--", &bastion.host]).spawn().ok()?;
        let shared = async {
            while !self.folder.path().join("jump").exists() && matches!(child.try_wait(), Ok(None)) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        _ = timeout(patience, shared).await;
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
        let address = target.address.ok_or_else(|| Failure::NoEntry("it has no IP address".into()))?;
        let spawned = self.command(Stdio::piped).args(["--", &address.to_string(), "sh -s"]).spawn();
        let mut child = spawned.map_err(|error| Failure::NoEntry(format!("could not run ssh: {error}")))?;
        let (Some(mut stdin), Some(mut stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Failure::NoEntry("ssh has no pipes".into()));
        };
        let mut frames = Frames::new(dump.bundle, dump.flags, &target.folder);
        let script = frames.script();
        // The other half of the node's time is for the ways that remain without SSH.
        let patience = dump.flags.node_dump_timeout / 2;
        let entry = Instant::now() + patience;
        let send = async move {
            _ = stdin.write_all(script.as_bytes()).await;
            Ok(())
        };
        let receive = async {
            let mut buffer = vec![0; 64 << 10];
            loop {
                let read = stdout.read(&mut buffer);
                let read = if frames.started { Ok(read.await) } else { timeout_at(entry, read).await };
                match read {
                    Ok(Ok(count @ 1..)) => frames.feed(&buffer[..count]),
                    Ok(_) => return Ok(()),
                    Err(_) => return Err(format!("no answer within {}", duration::show(patience))),
                }
                // A proxy of the user's may keep the pipes open, so their end is not waited for.
                if frames.finished {
                    return Err(String::new());
                }
            }
        };
        let ended = futures::try_join!(send, receive, async { Ok(complaint(stderr).await) });
        let why = ended.map_or_else(|why| why, |(_, _, said)| said);
        match (frames.started, frames.finished) {
            (_, true) => Ok(()),
            (true, _) => Err(Failure::BrokeOff(format!("the connection to {address} broke off: {why}"))),
            _ => Err(Failure::NoEntry(format!("could not log in to {address}: {why}"))),
        }
    }
}

/// The first lines that ssh wrote. The rest is drained, so that it never blocks.
async fn complaint(mut stderr: impl AsyncRead + Unpin) -> String {
    let mut said = Vec::new();
    _ = (&mut stderr).take(4096).read_to_end(&mut said).await;
    _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
    let said = String::from_utf8_lossy(&said).replace('\r', "");
    said.rsplit_once('\n').map_or("ssh gave no reason".into(), |(lines, _)| one_line(lines))
}

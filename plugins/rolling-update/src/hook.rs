//! Runs the operator's commands. Names reach them through the environment, never in the command's text.

use std::{process::Stdio, time::Duration};

use kops_cli::terminal;
use kops_model::duration::show;
use kops_roll::{event::Subject, world::Hook};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    process::Command,
    time::timeout,
};

/// How long output is still read once the hook has exited. A daemon that it left may hold the pipe for ever.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

/// Runs `command` in a shell, with its output on our stderr. If it outlasts `limit` or the future is
/// dropped, it is killed together with what it started.
pub(crate) async fn run(
    command: &str,
    hook: Hook,
    cluster: &str,
    subject: &Subject,
    limit: Duration,
) -> Result<(), String> {
    let (program, flag) = if cfg!(windows) { ("cmd", "/C") } else { ("sh", "-c") };
    let mut shell = Command::new(program);
    for variable in kops_cli::trace::FILE_VARIABLES {
        shell.env_remove(variable);
    }
    shell
        .args([flag, command])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    shell.envs([
        ("KOPS_HOOK", hook.name()),
        ("KOPS_CLUSTER_NAME", cluster),
        ("KOPS_INSTANCE_GROUP", subject.group.as_str()),
        ("KOPS_INSTANCE_ID", subject.instance.as_str()),
        ("KOPS_NODE_NAME", subject.node.as_ref().map_or("", |node| node.as_str())),
    ]);
    #[cfg(unix)]
    shell.process_group(0);
    let mut child = shell.spawn().map_err(|error| format!("could not start {program}: {error}"))?;
    let mut group = Group(child.id());
    let relays =
        [tokio::spawn(relay(hook, child.stdout.take())), tokio::spawn(relay(hook, child.stderr.take()))];
    let status = timeout(if limit.is_zero() { Duration::MAX } else { limit }, child.wait())
        .await
        .map_err(|_| format!("it was still running after {}", show(limit)))?;
    group.0 = None;
    for relay in relays {
        _ = timeout(LAST_OUTPUT, relay).await;
    }
    match status.map_err(|error| error.to_string())? {
        status if status.success() => Ok(()),
        status => Err(status.to_string()),
    }
}

async fn relay(hook: Hook, pipe: Option<impl AsyncRead + Unpin>) {
    let Some(pipe) = pipe else { return };
    let mut lines = BufReader::new(pipe).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        terminal::log(&format!("{}: {}", hook.name(), String::from_utf8_lossy(&line).trim_end()));
    }
}

/// A hook's process group, killed on drop while it is set.
struct Group(Option<u32>);

#[cfg(unix)]
impl Drop for Group {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        if let Some(leader) = self.0.and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    async fn hook(command: &str, limit: Duration) -> Result<(), String> {
        let subject =
            Subject { group: "nodes".into(), instance: "i-1".into(), node: Some("$(false); x".into()) };
        run(command, Hook::BeforeDrain, "a.io", &subject, limit).await
    }

    #[tokio::test]
    async fn names_arrive_in_the_environment_as_they_are() {
        let check = r#"[ "$KOPS_NODE_NAME" = '$(false); x' ] && [ "$KOPS_INSTANCE_GROUP/$KOPS_INSTANCE_ID" = nodes/i-1 ]"#;
        assert_eq!(hook(check, Duration::from_secs(30)).await, Ok(()));
    }

    #[tokio::test]
    async fn a_hook_that_fails_or_hangs_is_an_error() {
        assert_eq!(hook("exit 7", Duration::from_secs(30)).await, Err("exit status: 7".into()));
        assert_eq!(
            hook("sleep 60", Duration::from_millis(50)).await,
            Err("it was still running after 50ms".into())
        );
        assert_eq!(hook("sleep 0.1", Duration::ZERO).await, Ok(()));
    }
}

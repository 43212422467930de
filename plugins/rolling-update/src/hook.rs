//! Runs the user's hooks. Names reach them through the environment, never in the command's text.

use std::{collections::VecDeque, process::Stdio, sync::Mutex, time::Duration};

use kops_cli::{child::Child, terminal};
use kops_model::{GroupName, duration::show};
use kops_roll::report::Replacement;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    task::JoinHandle,
    time::{Instant, timeout, timeout_at},
};

/// How long the roll waits for output once the hook has exited. A daemon that it left may hold the pipe for ever.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);
/// How many pipes that daemons hold are still read. Without a limit a long roll would run out of files.
const MAX_HELD_PIPES: usize = 64;
/// The rest of a longer line is left out.
const MAX_LINE_LENGTH: usize = 16 << 10;

/// What a hook is told through its environment.
pub(crate) struct Occasion<'a> {
    /// The name of the hook's flag.
    pub(crate) hook: &'static str,
    pub(crate) cluster: &'a str,
    pub(crate) group: &'a GroupName,
    /// Absent for the check, which is about a whole group.
    pub(crate) replacement: Option<&'a Replacement>,
}

impl Occasion<'_> {
    /// What is not known is empty, so that no value is inherited.
    fn variables(&self) -> [(&'static str, &str); 7] {
        let replacement = self.replacement;
        let variables = [
            ("KOPS_HOOK", Some(self.hook)),
            ("KOPS_CLUSTER_NAME", Some(self.cluster)),
            ("KOPS_INSTANCE_GROUP", Some(self.group.as_str())),
            ("KOPS_INSTANCE_ID", replacement.map(|it| it.old.instance.as_str())),
            ("KOPS_NODE_NAME", replacement.and_then(|it| Some(it.old.node.as_ref()?.as_str()))),
            ("KOPS_NEW_INSTANCE_ID", replacement.and_then(|it| Some(it.new_instance.as_ref()?.as_str()))),
            ("KOPS_NEW_NODE_NAME", replacement.and_then(|it| Some(it.new_node.as_ref()?.as_str()))),
        ];
        variables.map(|(name, value)| (name, value.unwrap_or_default()))
    }
}

/// Runs `command` in a shell, with its output on our stderr. If it outlasts `limit` or the future is
/// dropped, it is stopped together with what it started.
pub(crate) async fn run(command: &str, occasion: &Occasion<'_>, limit: Duration) -> Result<(), String> {
    let (program, flag) = if cfg!(windows) { ("cmd", "/C") } else { ("sh", "-c") };
    let mut shell = Command::new(program);
    for variable in kops_cli::trace::FILE_VARIABLES {
        shell.env_remove(variable);
    }
    shell.args([flag, command]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    shell.envs(occasion.variables());
    let mut child =
        Child::spawn(&mut shell).map_err(|error| format!("could not start {program}: {error}"))?;
    let (stdout, stderr) = child.take_pipes();
    let relays = [tokio::spawn(relay(occasion.hook, stdout)), tokio::spawn(relay(occasion.hook, stderr))];
    let result = match timeout(if limit.is_zero() { Duration::MAX } else { limit }, child.wait()).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(status.to_string()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => {
            child.stop().await;
            Err(format!("it was still running after {}", show(limit)))
        }
    };
    let deadline = Instant::now() + OUTPUT_TIMEOUT;
    for mut relay in relays {
        if timeout_at(deadline, &mut relay).await.is_err() {
            keep_reading(relay);
        }
    }
    result
}

/// Leaves `relay` running, and closes the oldest pipe if too many are held.
fn keep_reading(relay: JoinHandle<()>) {
    static HELD: Mutex<VecDeque<JoinHandle<()>>> = Mutex::new(VecDeque::new());
    let Ok(mut held) = HELD.lock() else { return };
    held.retain(|relay| !relay.is_finished());
    held.push_back(relay);
    if held.len() > MAX_HELD_PIPES
        && let Some(oldest) = held.pop_front()
    {
        oldest.abort();
    }
}

/// Logs what comes through `pipe`. It never waits for our stderr, so neither does the hook.
async fn relay(hook: &'static str, pipe: Option<impl AsyncRead + Unpin>) {
    let Some(mut pipe) = pipe else { return };
    let (prefix, mut lines, mut buffer) = (format!("{hook}: "), Lines::default(), vec![0; 16 << 10]);
    while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
        terminal::log_details(&prefix, lines.feed(&buffer[..count]));
        // A pipe that is never empty must leave the thread to the watches and the signals too.
        tokio::task::yield_now().await;
    }
    terminal::log_details(&prefix, lines.rest());
}

/// Splits bytes into lines of limited length.
#[derive(Default)]
struct Lines {
    current: Vec<u8>,
    /// Set from where a line was cut to its end.
    skipping: bool,
}

impl Lines {
    /// The lines that `bytes` complete.
    fn feed(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        if self.skipping && !bytes.contains(&b'\n') {
            return lines;
        }
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            let ends_line = part.ends_with(b"\n");
            if self.skipping {
                self.skipping = !ends_line;
                continue;
            }
            self.current.extend_from_slice(part);
            if self.current.len() > MAX_LINE_LENGTH {
                self.current.truncate(MAX_LINE_LENGTH);
                self.skipping = !ends_line;
                lines.push(self.take() + " [the rest of this line was dropped]");
            } else if ends_line {
                lines.push(self.take());
            }
        }
        lines
    }

    /// A last line that has no newline.
    fn rest(mut self) -> Option<String> {
        if self.current.is_empty() { None } else { Some(self.take()) }
    }

    fn take(&mut self) -> String {
        let line = String::from_utf8_lossy(&self.current).trim_end().to_owned();
        self.current.clear();
        line
    }
}

#[cfg(all(test, unix))]
mod tests {
    use kops_roll::event::Subject;

    use super::*;

    async fn hook(command: &str, limit: Duration) -> Result<(), String> {
        let subject =
            Subject { group: "nodes".into(), instance: "i-1".into(), node: Some("$(false); x".into()) };
        let new = Subject { instance: "i-2".into(), node: None, ..subject.clone() };
        let (group, replacement) = (&subject.group.clone(), &Replacement::new(subject, Some(new)));
        let occasion =
            Occasion { hook: "before-drain", cluster: "a.io", group, replacement: Some(replacement) };
        run(command, &occasion, limit).await
    }

    #[tokio::test]
    async fn names_arrive_in_the_environment_as_they_are() {
        let check = r#"[ "$KOPS_NODE_NAME" = '$(false); x' ] && [ "$KOPS_INSTANCE_GROUP/$KOPS_INSTANCE_ID/$KOPS_NEW_INSTANCE_ID" = nodes/i-1/i-2 ]"#;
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

    #[test]
    fn lines_are_joined_across_reads_and_an_endless_one_is_cut() {
        let mut lines = Lines::default();
        assert_eq!(lines.feed(b"one\r\n\nt\xc3"), ["one", ""]);
        assert_eq!(lines.feed(b"\xa9\n"), ["t\u{e9}"]);
        let cut: Vec<_> = (0..100).flat_map(|_| lines.feed(&[b'x'; 10_000])).collect();
        assert_eq!(cut, ["x".repeat(MAX_LINE_LENGTH) + " [the rest of this line was dropped]"]);
        assert_eq!(lines.feed(b"xx\nnext\nlast"), ["next"]);
        assert_eq!(lines.rest(), Some("last".into()));
    }

    #[tokio::test]
    async fn only_the_newest_pipes_of_daemons_stay_open() {
        let relays: Vec<_> = (0..=MAX_HELD_PIPES).map(|_| tokio::spawn(std::future::pending())).collect();
        let handles: Vec<_> = relays.iter().map(JoinHandle::abort_handle).collect();
        relays.into_iter().for_each(keep_reading);
        tokio::time::sleep(Duration::from_millis(10)).await;
        assert!(handles[0].is_finished() && !handles[MAX_HELD_PIPES].is_finished());
    }
}

//! Runs another program, such as a hook or kOps, and logs its output.

use std::{collections::VecDeque, process::Stdio, sync::Mutex, time::Duration};

use kops_cli::{child::Child, terminal};
use kops_model::duration::show;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    sync::watch,
    task::JoinHandle,
    time::{Instant, timeout, timeout_at},
};

/// How long we wait for output once the program has exited. A daemon that it left may hold the pipe for ever.
const OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);
/// The same for output that we need whole.
const KEPT_OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);
/// How many pipes that daemons hold are still read. Without a limit a long roll would run out of files.
const MAX_HELD_PIPES: usize = 64;
/// The rest of a longer line is left out.
const MAX_LINE_LENGTH: usize = 16 << 10;
/// A program that prints more than this for us to keep finds its pipe closed.
const MAX_KEPT_BYTES: u64 = 64 << 20;

/// What becomes of a program's stdout. Its stderr is always logged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stdout {
    Log,
    Keep,
}

/// How a program failed.
#[derive(Debug)]
pub(crate) struct Failure {
    /// Its exit status, or why it has none.
    pub(crate) cause: String,
    /// The last line on its stderr.
    pub(crate) last_line: String,
}

/// Runs `command`, and logs its output under `name`. If it outlasts `limit` or the future is dropped, it is
/// stopped together with what it started. A limit of zero is none. Returns its stdout, if that is kept.
pub(crate) async fn run(
    name: &'static str,
    mut command: Command,
    limit: Duration,
    stdout: Stdout,
) -> Result<String, Failure> {
    for variable in kops_cli::trace::FILE_VARIABLES {
        command.env_remove(variable);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = Child::spawn(&mut command).map_err(|error| Failure {
        cause: format!("could not start {}: {error}", command.as_std().get_program().display()),
        last_line: String::new(),
    })?;
    let (stdout_pipe, stderr_pipe) = child.take_pipes();
    let (kept, last_line) = (watch::Sender::default(), watch::Sender::default());
    let relays = [
        match stdout {
            Stdout::Log => tokio::spawn(relay(name, stdout_pipe, watch::Sender::default())),
            Stdout::Keep => tokio::spawn(keep(stdout_pipe, kept.clone())),
        },
        tokio::spawn(relay(name, stderr_pipe, last_line.clone())),
    ];
    let result = match timeout(if limit.is_zero() { Duration::MAX } else { limit }, child.wait()).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(status.to_string()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => {
            child.stop().await;
            Err(format!("it was still running after {}", show(limit)))
        }
    };
    let deadline = Instant::now() + if stdout == Stdout::Keep { KEPT_OUTPUT_TIMEOUT } else { OUTPUT_TIMEOUT };
    for mut relay in relays {
        if timeout_at(deadline, &mut relay).await.is_err() {
            keep_reading(relay);
        }
    }
    match result {
        Ok(()) => Ok(kept.send_replace(String::new())),
        Err(cause) => Err(Failure { cause, last_line: last_line.send_replace(String::new()) }),
    }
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

/// Logs what comes through `pipe`, and keeps its last line. It never waits for our stderr, so neither does
/// the program.
async fn relay(name: &'static str, pipe: Option<impl AsyncRead + Unpin>, last_line: watch::Sender<String>) {
    let Some(mut pipe) = pipe else { return };
    let (prefix, mut lines, mut buffer) = (format!("{name}: "), Lines::default(), vec![0; 16 << 10]);
    let log = |lines: Vec<String>| {
        if let Some(last) = lines.iter().rfind(|line| !line.is_empty()) {
            last_line.send_replace(last.clone());
        }
        terminal::log_details(&prefix, lines);
    };
    while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
        log(lines.feed(&buffer[..count]));
        // A pipe that is never empty must leave the thread to the watches and the signals too.
        tokio::task::yield_now().await;
    }
    log(Vec::from_iter(lines.rest()));
}

/// Sends what comes through `pipe` as one text, once the pipe is closed.
async fn keep(pipe: Option<impl AsyncRead + Unpin>, text: watch::Sender<String>) {
    let Some(pipe) = pipe else { return };
    let (mut pipe, mut bytes) = (pipe.take(MAX_KEPT_BYTES), Vec::new());
    _ = pipe.read_to_end(&mut bytes).await;
    text.send_replace(String::from_utf8_lossy(&bytes).into_owned());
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

#[cfg(test)]
mod tests {
    use super::*;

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

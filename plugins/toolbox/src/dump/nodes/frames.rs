//! Splits the one stream that `collect.sh` prints into files.
//!
//! A frame is a line that starts with a random mark. The mark travels on stdin, so no log can hold it.

use std::{
    hash::{BuildHasher, RandomState},
    mem,
};

use super::files::{self, NodePaths};
use crate::{
    bundle::{Bundle, BundlePath, Status, Writer},
    flags::Flags,
};

/// How much of a file's start is checked before any of it is saved. A whole private key fits.
const HEAD_BYTES: usize = 32 << 10;
/// The most that is kept of a frame's line or of a command's stderr.
const MAX_MESSAGE_BYTES: usize = 8 << 10;

/// How far the script on the node has got.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScriptState {
    NotStarted,
    Running,
    Finished,
}

/// Parses the output of one node's script, and saves the files in it.
pub(super) struct Frames<'a> {
    bundle: &'a Bundle,
    flags: &'a Flags,
    paths: NodePaths<'a>,
    /// A line break, the mark and a space.
    boundary: String,
    pending: Vec<u8>,
    file: Option<IncomingFile<'a>>,
    pub(super) state: ScriptState,
}

impl<'a> Frames<'a> {
    pub(super) fn new(bundle: &'a Bundle, flags: &'a Flags, folder: &'a BundlePath) -> Self {
        let (boundary, paths) =
            (format!("\n~{:016x} ", RandomState::new().hash_one(0)), NodePaths::new(folder));
        Self {
            bundle,
            flags,
            paths,
            boundary,
            pending: Vec::new(),
            file: None,
            state: ScriptState::NotStarted,
        }
    }

    /// The script whose output this reads. Nothing in it comes from the cluster.
    pub(super) fn script(&self) -> String {
        let limit =
            i64::try_from(self.flags.max_file_size).map(|limit| limit.to_string()).unwrap_or_default();
        let since = self.flags.since.map(|since| format!("--since=-{}s", since.as_secs().max(1)));
        let window =
            since.or(self.journal_lines().map(|lines| format!("--lines={lines}"))).unwrap_or_default();
        let (mark, logs) = (self.boundary.trim(), files::log_patterns());
        let seconds = self.flags.node_dump_timeout.as_secs().max(1);
        format!(
            "mark='{mark}' seconds='{seconds}' limit='{limit}' window='{window}' logs='{logs}'\n{}",
            include_str!("collect.sh")
        )
    }

    /// About as many lines as fit in a file. Reading gigabytes of journal only to keep their end would
    /// use up the node's time.
    fn journal_lines(&self) -> Option<usize> {
        if self.flags.since.is_some() {
            return None;
        }
        let lines = i32::try_from(self.flags.max_file_size / 100).ok()?;
        usize::try_from(lines.max(1000)).ok()
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        let mut pending = mem::take(&mut self.pending);
        pending.extend(bytes);
        let mut rest = &pending[..];
        loop {
            let found = find(rest, self.boundary.as_bytes());
            let data;
            (data, rest) = rest.split_at(found.unwrap_or(rest.len().saturating_sub(self.boundary.len())));
            if let Some(file) = &mut self.file {
                file.feed(data);
            }
            let Some(line) = found.map(|_| &rest[self.boundary.len()..]) else { break };
            match find(line, b"\n") {
                Some(end) => {
                    self.handle_frame(&String::from_utf8_lossy(&line[..end]));
                    rest = &line[end + 1..];
                }
                None if line.len() > MAX_MESSAGE_BYTES => rest = line,
                None => break,
            }
        }
        self.pending = rest.to_vec();
    }

    fn handle_frame(&mut self, frame: &str) {
        match frame.split_once(' ').unwrap_or((frame, "")) {
            ("hello", _) if self.state == ScriptState::NotStarted => self.state = ScriptState::Running,
            ("bye", _) => self.state = ScriptState::Finished,
            ("packed", path) => self.bundle.skip(&self.paths.allocate(path), files::COMPRESSED),
            (kind @ ("begin" | "journal"), source) => {
                self.file = Some(IncomingFile {
                    bundle: self.bundle,
                    name: self.paths.allocate(source.strip_suffix(".gz").unwrap_or(source)),
                    limit: self.flags.max_file_size,
                    lines_left: if kind == "journal" { self.journal_lines() } else { None },
                    body: Body::Head(Vec::new()),
                    is_truncated: false,
                    stderr: None,
                });
            }
            ("said", _) => {
                if let Some(file) = &mut self.file {
                    file.stderr = Some(Vec::new());
                }
            }
            ("end", _) => {
                if let Some(file) = self.file.take() {
                    file.end();
                }
            }
            _ => {}
        }
    }
}

/// One file on its way to the bundle.
struct IncomingFile<'a> {
    bundle: &'a Bundle,
    name: BundlePath,
    limit: u64,
    /// How many of the requested journal lines have not come. At zero, the journal probably had more.
    lines_left: Option<usize>,
    body: Body<'a>,
    /// Whether the node sent only the end of the file.
    is_truncated: bool,
    /// The end of the command's stderr, once its output is over.
    stderr: Option<Vec<u8>>,
}

enum Body<'a> {
    /// The start of the file, which is not saved yet.
    Head(Vec<u8>),
    /// The file was truncated within a line, whose rest is being dropped.
    MidLine,
    Saving(Box<Writer<'a>>),
    Compressed,
}

impl IncomingFile<'_> {
    fn feed(&mut self, data: &[u8]) {
        if let Some(stderr) = &mut self.stderr {
            stderr.extend(data);
            if stderr.len() > MAX_MESSAGE_BYTES {
                // Whole lines go, since half a secret would match no pattern.
                let excess = stderr.len() - MAX_MESSAGE_BYTES;
                stderr.drain(..find(&stderr[excess..], b"\n").map_or(stderr.len(), |end| excess + end + 1));
            }
            return;
        }
        if let Some(left) = &mut self.lines_left {
            *left = left.saturating_sub(data.iter().filter(|byte| **byte == b'\n').count());
        }
        self.save(data, false);
    }

    fn save(&mut self, data: &[u8], last: bool) {
        match &mut self.body {
            Body::Head(head) => {
                head.extend(data);
                if head.len() >= HEAD_BYTES || last {
                    let head = mem::take(head);
                    self.start_saving(&head);
                }
            }
            Body::MidLine => {
                if let Some(end) = find(data, b"\n") {
                    self.body = Body::Head(data[end..].to_vec());
                }
            }
            Body::Saving(writer) => _ = writer.write(data),
            Body::Compressed => {}
        }
    }

    /// The first line is the script's `whole`, or else the rest of the line at which the file was truncated.
    fn start_saving(&mut self, head: &[u8]) {
        self.is_truncated = !head.starts_with(b"whole\n");
        let Some(start) = after_line(head, 0) else { return self.body = Body::MidLine };
        self.body = if files::is_compressed(start) {
            Body::Compressed
        } else {
            let mut writer = self.bundle.create_log(&self.name, self.limit);
            writer.write(without_rest_of_key(start));
            Body::Saving(Box::new(writer))
        };
    }

    fn end(mut self) {
        let stderr = String::from_utf8_lossy(&self.stderr.take().unwrap_or_default()).into_owned();
        let (message, status) = stderr.rsplit_once("status ").unwrap_or((&stderr, "unknown"));
        let failure = (status != "0").then(|| format!("it ended with status {status}: {}", message.trim()));
        let is_empty = matches!(&self.body, Body::Head(head) if head == b"whole\n");
        match &failure {
            Some(_) if status == "127" => return self.bundle.skip(&self.name, "the node lacks the tool"),
            Some(failure) if is_empty => return self.bundle.fail(&self.name, failure),
            _ => self.save(&[], true),
        }
        let too_large = "it is larger than --max-file-size, so only its end is kept";
        match (self.body, failure) {
            (Body::Compressed, _) => self.bundle.skip(&self.name, files::COMPRESSED),
            (Body::Saving(writer), Some(failure)) => writer.fail(failure),
            (_, Some(failure)) => self.bundle.fail(&self.name, failure),
            (Body::Saving(writer), None) if self.is_truncated || self.lines_left == Some(0) => {
                writer.finish_as(Status::Truncated, Some(&too_large));
            }
            (Body::Saving(writer), None) => writer.finish(),
            (_, None) => {
                self.bundle.record(&self.name, Status::Truncated, Some(&"no whole line fits --max-file-size"))
            }
        }
    }
}

/// Redaction knows a private key by its first line, which truncation or log rotation may have removed.
fn without_rest_of_key(text: &[u8]) -> &[u8] {
    let end_marker = find(text, b"PRIVATE KEY").filter(|&at| {
        let line = text[..at].rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        find(line, b"-----END ").is_some()
    });
    end_marker.map_or(text, |at| after_line(text, at).unwrap_or_default())
}

fn after_line(text: &[u8], from: usize) -> Option<&[u8]> {
    find(&text[from..], b"\n").map(|end| &text[from + end + 1..])
}

fn find(text: &[u8], word: &[u8]) -> Option<usize> {
    text.windows(word.len()).position(|window| window[0] == word[0] && window == word)
}

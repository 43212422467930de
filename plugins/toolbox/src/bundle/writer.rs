//! Writes one file of the bundle, and records how that ended.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufWriter, Write},
};

use super::{Bundle, BundlePath, Status};
use crate::redact::LineRedactor;

/// One file being written. Dropped before [`Writer::finish`], it stays in the index as truncated, and a
/// last partial line is left out, since half a secret would match no pattern.
pub(crate) struct Writer<'a> {
    bundle: &'a Bundle,
    name: BundlePath,
    file: Option<BufWriter<File>>,
    /// Absent if the caller has already redacted what it writes.
    lines: Option<LineRedactor<'a>>,
    bytes_left: u64,
    /// Whether the outcome has been recorded. Nothing is written after that.
    ended: bool,
}

impl<'a> Writer<'a> {
    /// A writer without a file, which only keeps the outcome.
    pub(super) fn new(bundle: &'a Bundle, name: &BundlePath) -> Self {
        Self { bundle, name: name.clone(), file: None, lines: None, bytes_left: u64::MAX, ended: false }
    }

    /// Opens the file, and returns whether that worked.
    pub(super) fn open(&mut self, open: impl FnOnce() -> io::Result<File>) -> bool {
        self.try_io(|writer| open().map(|file| writer.file = Some(BufWriter::new(file))));
        self.file.is_some()
    }

    /// Makes the writer redact line by line, and stop after `limit` bytes of input.
    pub(super) fn redacting(self, lines: LineRedactor<'a>, limit: u64) -> Self {
        Self { lines: Some(lines), bytes_left: limit, ..self }
    }

    /// Runs `step`. If that fails, so does the item.
    fn try_io(&mut self, step: impl FnOnce(&mut Self) -> io::Result<()>) {
        let Err(error) = step(self) else { return };
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            self.bundle.disk_full.notify_one();
        }
        self.bundle.fail(&self.name, format!("could not write it: {error}"));
        (self.file, self.ended) = (None, true);
    }

    fn write_to_file(&mut self, bytes: &[u8]) {
        self.try_io(|writer| writer.file.as_mut().map_or(Ok(()), |file| file.write_all(bytes)));
    }

    /// Appends bytes. Returns false once the size limit or an error has ended the file.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> bool {
        if self.ended {
            return false;
        }
        let taken = &bytes[..bytes.len().min(self.bytes_left.try_into().unwrap_or(usize::MAX))];
        self.bytes_left -= taken.len() as u64;
        match self.lines.as_mut().map(|lines| lines.feed(taken)) {
            Some(redacted) => self.write_to_file(&redacted),
            None => self.write_to_file(taken),
        }
        if taken.len() < bytes.len() {
            self.end(Status::Truncated, Some(&"it is larger than --max-file-size"));
        }
        !self.ended
    }

    /// Closes the file as complete, unless it was truncated or could not be written.
    pub(crate) fn finish(self) {
        self.finish_as(Status::Ok, None);
    }

    /// Writes the last line and closes the file. Records this outcome, unless there already is one.
    pub(crate) fn finish_as(mut self, status: Status, error: Option<&dyn Display>) {
        if !self.ended
            && let Some(lines) = self.lines.take()
        {
            self.write_to_file(&lines.finish());
        }
        self.end(status, error);
    }

    /// Closes the file as failed, because its source failed part of the way through.
    pub(crate) fn fail(mut self, error: impl Display) {
        self.end(Status::Failed, Some(&error));
    }

    fn end(&mut self, status: Status, error: Option<&dyn Display>) {
        self.try_io(|writer| writer.file.take().map_or(Ok(()), |mut file| file.flush()));
        if !self.ended {
            self.ended = true;
            self.bundle.record(&self.name, status, error);
        }
    }
}

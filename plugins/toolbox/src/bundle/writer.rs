//! Writes one file of the bundle, and records how that ended.

use std::{
    fmt::Display,
    fs::File,
    io::{self, BufWriter, Write},
};

use super::{Bundle, Name, Status};
use crate::redact::Lines;

/// One file being written. Dropped before [`Writer::finish`], it stays in the index as truncated, and a
/// last partial line is left out, since half a secret would match no pattern.
pub(crate) struct Writer<'a> {
    bundle: &'a Bundle,
    name: Name,
    file: Option<BufWriter<File>>,
    lines: Option<Lines<'a>>,
    room: u64,
    /// Its outcome has been recorded.
    ended: bool,
}

impl<'a> Writer<'a> {
    /// A writer without a file, which only keeps the outcome.
    pub(super) fn new(bundle: &'a Bundle, name: &Name) -> Self {
        Self { bundle, name: name.clone(), file: None, lines: None, room: u64::MAX, ended: false }
    }

    /// Gives it a file, and says whether that worked.
    pub(super) fn open(&mut self, open: impl FnOnce() -> io::Result<File>) -> bool {
        self.attempt(|writer| open().map(|file| writer.file = Some(BufWriter::new(file))));
        self.file.is_some()
    }

    /// Makes it redact line by line, and stop after `limit` bytes of input.
    pub(super) fn by_lines(self, lines: Lines<'a>, limit: u64) -> Self {
        Self { lines: Some(lines), room: limit, ..self }
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> io::Result<()>) {
        let Err(error) = step(self) else { return };
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            self.bundle.disk_full.notify_one();
        }
        self.bundle.fail(&self.name, format!("could not write it: {error}"));
        (self.file, self.ended) = (None, true);
    }

    fn put(&mut self, bytes: &[u8]) {
        self.attempt(|writer| writer.file.as_mut().map_or(Ok(()), |file| file.write_all(bytes)));
    }

    /// Adds bytes. Says whether it wants more.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> bool {
        if self.ended {
            return false;
        }
        let taken = &bytes[..bytes.len().min(self.room.try_into().unwrap_or(usize::MAX))];
        self.room -= taken.len() as u64;
        match self.lines.as_mut().map(|lines| lines.feed(taken)) {
            Some(redacted) => self.put(&redacted),
            None => self.put(taken),
        }
        if taken.len() < bytes.len() {
            self.end(Status::Truncated, Some(&"it is larger than --max-file-size"));
        }
        !self.ended
    }

    /// Ends it as whole, unless it was cut or could not be written.
    pub(crate) fn finish(self) {
        self.finish_as(Status::Ok, None);
    }

    /// Ends it with its last line, and with this outcome unless it already has one.
    pub(crate) fn finish_as(mut self, status: Status, error: Option<&dyn Display>) {
        let rest = self.lines.take().filter(|_| !self.ended).map(Lines::finish).unwrap_or_default();
        self.put(&rest);
        self.end(status, error);
    }

    /// Ends it after its source broke off.
    pub(crate) fn abandon(mut self, error: impl Display) {
        self.end(Status::Failed, Some(&error));
    }

    fn end(&mut self, status: Status, error: Option<&dyn Display>) {
        self.attempt(|writer| writer.file.take().map_or(Ok(()), |mut file| file.flush()));
        if !std::mem::replace(&mut self.ended, true) {
            self.bundle.record(&self.name, status, error);
        }
    }
}

//! Stdout and stderr themselves. A write here blocks until the reader makes room.

use std::{
    io::{self, ErrorKind, IsTerminal, Write},
    sync::LazyLock,
    thread,
    time::Duration,
};

/// A pipe makes room a page at a time, so writes of this size show that a slow reader still reads.
const CHUNK: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// Writes all of `text`, and calls `progressed` after each part.
    pub(super) fn write(self, text: &str, progressed: impl Fn()) -> io::Result<()> {
        let mut writer: Box<dyn Write> = match self {
            Self::Stdout => Box::new(io::stdout()),
            Self::Stderr => Box::new(io::stderr()),
        };
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            match when_ready(|| writer.write(&rest[..rest.len().min(CHUNK)]))? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => rest = &rest[written..],
            }
            progressed();
        }
        when_ready(|| writer.flush())
    }

    /// How many bytes wait in the pipe, if it is one. This shows a reader that takes less than a page.
    #[cfg(unix)]
    pub(super) fn unread(self) -> Option<u64> {
        match self {
            Self::Stdout => rustix::io::ioctl_fionread(io::stdout()).ok(),
            Self::Stderr => rustix::io::ioctl_fionread(io::stderr()).ok(),
        }
    }

    #[cfg(not(unix))]
    pub(super) fn unread(self) -> Option<u64> {
        None
    }
}

/// Repeats `attempt` while it would block. Another process that shares the stream may have made it
/// non-blocking.
fn when_ready<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}

/// Whether stdout and stderr go to one terminal, pipe or file.
pub(crate) fn has_one_reader() -> bool {
    static ONE_READER: LazyLock<bool> =
        LazyLock::new(|| io::stdout().is_terminal() && io::stderr().is_terminal() || are_one_file());
    *ONE_READER
}

#[cfg(unix)]
fn are_one_file() -> bool {
    use std::{
        fs::File,
        os::{
            fd::{AsFd, BorrowedFd},
            unix::fs::MetadataExt,
        },
    };
    let identity = |fd: BorrowedFd<'_>| {
        let metadata = File::from(fd.try_clone_to_owned().ok()?).metadata().ok()?;
        Some((metadata.dev(), metadata.ino()))
    };
    let stdout = identity(io::stdout().as_fd());
    stdout.is_some() && stdout == identity(io::stderr().as_fd())
}

#[cfg(not(unix))]
fn are_one_file() -> bool {
    false
}

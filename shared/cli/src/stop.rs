//! The first signal asks for a stop at a safe point. A second interrupt stops at once.

use std::{
    io,
    time::{Duration, Instant},
};

use tokio::sync::{
    mpsc::{self, Receiver},
    watch,
};

use crate::{Error, Exit, child, outbox, terminal, trace};

/// Signals this close together are one request. `timeout` signals its command and then its whole process
/// group, and wrappers such as `sudo` pass on a signal that we were sent too.
const DEBOUNCE: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Signal {
    /// Ctrl-C or SIGTERM.
    Interrupt,
    /// The terminal was closed. The kernel and the shell may both report that, so a second one does not mean "at once".
    HangUp,
}

/// Tells whether the user has asked for a stop.
#[derive(Debug, Clone)]
pub struct Stop(watch::Receiver<bool>);

impl Stop {
    pub(crate) fn listen() -> io::Result<Self> {
        let (sender, receiver) = watch::channel(false);
        let mut signals = signals()?;
        tokio::spawn(async move {
            // A hang-up asks for a stop too, but only a repeated interrupt exits at once.
            let mut first_interrupt = (signals.recv().await? == Signal::Interrupt).then(Instant::now);
            sender.send_replace(true);
            tokio::task::spawn_blocking(trace::flush);
            while let Some(signal) = signals.recv().await {
                if signal == Signal::Interrupt
                    && first_interrupt.get_or_insert_with(Instant::now).elapsed() >= DEBOUNCE
                {
                    exit_at_once();
                }
            }
            Some(())
        });
        Ok(Self(receiver))
    }

    /// Whether a stop has been asked for.
    pub fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    /// Resolves once a stop has been asked for, and immediately on every later call.
    pub async fn requested(&self) {
        if self.0.clone().wait_for(|stop| *stop).await.is_err() {
            std::future::pending().await
        }
    }

    /// Runs work that is safe to abandon at any point, unless a stop comes first.
    pub async fn or<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::select! {
            () = self.requested() => Err(Error::new(Exit::Stopped, "stopped; nothing was changed")),
            result = work => result,
        }
    }
}

fn exit_at_once() -> ! {
    terminal::say("Stopped at once, without cleaning up.");
    child::kill_all();
    trace::finish(Exit::Stopped);
    outbox::close_at_once();
    std::process::exit(Exit::Stopped as i32)
}

#[cfg(unix)]
fn signals() -> io::Result<Receiver<Signal>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut kinds =
        vec![(SignalKind::interrupt(), Signal::Interrupt), (SignalKind::terminate(), Signal::Interrupt)];
    if !hang_up_is_ignored() {
        kinds.push((SignalKind::hangup(), Signal::HangUp));
    }
    let (sender, receiver) = mpsc::channel(1);
    for (kind, meaning) in kinds {
        let (mut signals, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(
            async move { while signals.recv().await.is_some() && sender.send(meaning).await.is_ok() {} },
        );
    }
    Ok(receiver)
}

/// Whether we were started as by `nohup`. Listening for the signal would undo that.
#[cfg(unix)]
#[allow(unsafe_code, reason = "there is no safe way to read how a signal is handled")]
fn hang_up_is_ignored() -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(windows)]
fn signals() -> io::Result<Receiver<Signal>> {
    let (mut signals, (sender, receiver)) = (tokio::signal::windows::ctrl_c()?, mpsc::channel(1));
    tokio::spawn(async move {
        while signals.recv().await.is_some() && sender.send(Signal::Interrupt).await.is_ok() {}
    });
    Ok(receiver)
}

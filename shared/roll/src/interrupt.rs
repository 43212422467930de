//! Ends a piece of work at a signal or at `--timeout`.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// Why work was dropped before it finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interrupt {
    /// The user asked for a stop.
    Stopped,
    /// `--timeout`, which has this value, ran out.
    TimedOut(Duration),
}

/// Runs `work` until it finishes, `stopped` resolves, or `timeout` has passed since `began`.
pub async fn until_interrupted<T>(
    stopped: impl Future<Output = ()>,
    began: Instant,
    timeout: Option<Duration>,
    work: impl Future<Output = T>,
) -> Result<T, Interrupt> {
    let limit = timeout.unwrap_or_default();
    tokio::select! {
        biased;
        () = stopped => Err(Interrupt::Stopped),
        () = sleep_until(began + limit), if timeout.is_some() => Err(Interrupt::TimedOut(limit)),
        value = work => Ok(value),
    }
}

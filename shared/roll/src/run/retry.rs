//! Retries the requests of the cleanup, which has no loop to read and decide again.

use std::time::Duration;

use kops_model::Fault;
use tokio::time::Instant;

const PAUSE: Duration = Duration::from_millis(500);

/// Repeats `request` while it fails in a way that may pass: until `deadline`, and at least once.
pub(super) async fn retry_until<T, F: Future<Output = Result<T, Fault>>>(
    deadline: Instant,
    request: impl FnMut() -> F,
) -> Result<T, Fault> {
    let mut failures = 0;
    let choose_pause = |fault: &Fault, _| {
        failures += 1;
        (fault.may_pass() && (failures == 1 || Instant::now() < deadline)).then_some(PAUSE)
    };
    kops_retry::retry(request, choose_pause).await
}

//! What a provider needs on a cloud that has no groups, and so launches no replacement by itself.

use async_trait::async_trait;
use kops_model::{Fault, GroupName};

/// Brings groups back to their stored size, as `kops update cluster --yes` does.
#[async_trait(?Send)]
pub trait Refiller: Send + Sync {
    /// Fails, with the remedy, if a refill would fail or would change anything else. It changes nothing,
    /// and may take minutes.
    async fn check(&self) -> Result<(), String>;

    /// Does whatever proof is left once a run has been confirmed. It may take minutes.
    async fn prove(&self, group: &GroupName) -> Result<(), String>;

    /// Fails unless a refill has been proven to work, and that proof still holds. It is quick.
    async fn require_proof(&self) -> Result<(), Fault>;

    /// Creates the machines that `group` lacks. It may refill other groups too.
    async fn refill(&self, group: &GroupName) -> Result<(), Fault>;
}

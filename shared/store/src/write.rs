//! The few writes that we make: conditional, and with the protection that the file already had.

use std::time::Duration;

use kops_model::{Fault, FaultKind};
use kops_retry::Backoff;

use crate::{backend::UnreadableAcl, store::Store};

/// Retries `write` after a transient fault. The fault may hide a success, so `write` must be idempotent.
async fn retry<F: Future<Output = Result<(), Fault>>>(write: impl FnMut() -> F) -> Result<(), Fault> {
    let backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(2)).attempts(5);
    backoff.retry(write, |fault| fault.kind == FaultKind::Transient).await
}

impl Store {
    /// Replaces the file at `url` if it holds `old`. One that already holds `new` is left as it is.
    /// Anything else is a conflict, and nothing is written.
    pub async fn swap(&self, url: &str, old: &[u8], new: &[u8]) -> Result<(), Fault> {
        let (folder, name) = self.split_url(url)?;
        let file = folder.locate(name);
        retry(|| async {
            match folder.backend.read(&file).await? {
                Some(found) if found.bytes == new => Ok(()),
                Some(found) if found.bytes == old => {
                    folder.backend.write_if_unchanged(&file, &found, new).await
                }
                _ => Err(Fault::new(
                    FaultKind::Conflict,
                    format!("write {url}"),
                    "someone else has changed it",
                )),
            }
        })
        .await
    }

    pub(crate) async fn delete(&self, url: &str) -> Result<(), Fault> {
        let (folder, name) = self.split_url(url)?;
        let file = folder.locate(name);
        retry(|| folder.backend.delete(&file)).await
    }

    /// Why a write to `url` would lose its ACL, if it would.
    pub async fn unreadable_acl(&self, url: &str) -> Result<Option<UnreadableAcl>, Fault> {
        let (folder, name) = self.split_url(url)?;
        folder.backend.unreadable_acl(&folder.locate(name)).await
    }

    /// Writes the file at `url` with the encryption and access rights of the one at `like`.
    pub async fn write_like(&self, url: &str, like: &str, bytes: &[u8]) -> Result<(), Fault> {
        let (folder, name) = self.split_url(url)?;
        let (reference_folder, reference_name) = self.split_url(like)?;
        if folder.backend.id() != reference_folder.backend.id() {
            let cause = format!("{like} is in another store, whose protection cannot be copied");
            return Err(Fault::new(FaultKind::Rejected, format!("write {url}"), cause));
        }
        let (file, reference) = (folder.locate(name), reference_folder.locate(reference_name));
        retry(|| folder.backend.write_like(&file, &reference, bytes)).await
    }
}

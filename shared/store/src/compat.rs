//! Released items that newer ones have replaced.

use kops_cloud::Session;
use kops_model::Fault;

use crate::Store;

impl Store {
    /// The store at `url`. Reads nothing, and fails if the URL or its settings cannot be used.
    #[deprecated(note = "use `Store::new`, which needs no AWS session")]
    pub fn open(url: &str, session: &Session) -> Result<Self, Fault> {
        Self::new(url, &session.clone().into())
    }

    /// The denial that would make a write to `url` lose its ACL, if there is one.
    #[deprecated(note = "use `Store::unreadable_acl`, which also gives the remedy")]
    pub async fn why_acl_unknown(&self, url: &str) -> Result<Option<Fault>, Fault> {
        Ok(self.unreadable_acl(url).await?.map(|acl| acl.fault))
    }
}

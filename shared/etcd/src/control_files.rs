//! The two files under `control/` by which etcd-manager knows that a cluster exists, and what it should be.

/// etcd-manager writes this once. Without it, it takes the cluster for new, and starts an empty etcd.
pub const CREATED: &str = "control/etcd-cluster-created";
/// kOps writes this with each update. Without it, etcd-manager does nothing.
pub const SPEC: &str = "control/etcd-cluster-spec";

/// Control files that one etcd cluster's backup store has lost.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LostControlFiles {
    /// The name of the etcd cluster, such as `main`.
    pub etcd: String,
    /// The URL of its backup store.
    pub store: String,
    /// Whether [`CREATED`] is missing or empty.
    pub created: bool,
    /// Whether [`SPEC`] is.
    pub spec: bool,
    /// Whether [`CREATED`] is there and empty. etcd-manager then stops at an error.
    pub is_created_empty: bool,
}

impl LostControlFiles {
    /// `None` if both files have content. A file that is absent has no size.
    pub fn of(etcd: &str, store: &str, created_size: Option<u64>, spec_size: Option<u64>) -> Option<Self> {
        let [created, spec] = [created_size, spec_size].map(|size| size.unwrap_or(0) == 0);
        (created || spec).then(|| Self {
            etcd: etcd.into(),
            store: store.into(),
            created,
            spec,
            is_created_empty: created_size == Some(0),
        })
    }

    /// Names the files, what their loss leads to, and the remedy.
    pub fn describe(&self) -> String {
        let store = &self.store;
        let remedy = format!("first put {CREATED} back, with any content, such as {{}}");
        match (self.created, self.spec) {
            _ if self.is_created_empty => {
                format!(
                    "{store}/{CREATED} is empty, so etcd-manager neither backs up nor repairs; give it any content, such as {{}}"
                )
            }
            (true, true) => format!(
                "{store} lacks {CREATED} and {SPEC}. Do not run `kops update cluster`, after which etcd-manager \
                 would start an empty etcd; {remedy}"
            ),
            (true, false) => format!(
                "{store} lacks {CREATED}, so etcd-manager may start an empty etcd at any moment. Do not run \
                 `kops update cluster` or restart the control plane; {remedy}"
            ),
            (false, _) => format!(
                "{store} lacks {SPEC}, so etcd-manager's next leader would neither back up nor repair; \
                 `kops update cluster --yes` writes it again"
            ),
        }
    }
}

//! The contents of the watch cache: the objects of each kind, and whether they are current.

use std::{collections::BTreeMap, sync::Arc};

use kops_model::{
    Fault, KubeView,
    budget::Budget,
    node::Node,
    pod::Pod,
    scheduling::{PodNeeds, Resources, Scheduling},
};

#[derive(Default)]
pub(crate) struct Stores {
    /// Counts the changes to any of the stores.
    pub changes: u64,
    pub nodes: Store<Node, Resources>,
    pub pods: Store<Pod, Arc<PodNeeds>>,
    pub budgets: Store<Budget, ()>,
}

/// The objects of one kind, by [`Resource::key`](crate::wire::Resource::key), each with its
/// [`Resource::Extra`](crate::wire::Resource::Extra).
#[derive(Default)]
pub(crate) struct Store<T, E> {
    pub items: BTreeMap<String, (Arc<T>, E)>,
    status: SyncStatus,
}

#[derive(Default)]
pub(crate) enum SyncStatus {
    /// A list is under way, and the items must not be used until it ends.
    #[default]
    Listing,
    Synced,
    Failed(Fault),
}

impl<T, E> Store<T, E> {
    /// Returns whether readers should be woken. Another fault of the same kind does not wake them.
    pub fn set_status(&mut self, status: SyncStatus) -> bool {
        let has_changed = match (&self.status, &status) {
            (SyncStatus::Synced, SyncStatus::Synced) => false,
            (SyncStatus::Failed(old), SyncStatus::Failed(new)) => old.kind != new.kind,
            _ => true,
        };
        self.status = status;
        has_changed
    }

    fn is_listing(&self) -> bool {
        matches!(self.status, SyncStatus::Listing)
    }

    fn has_failed(&self) -> bool {
        matches!(self.status, SyncStatus::Failed(_))
    }

    fn entries(&self) -> Result<impl Iterator<Item = &(Arc<T>, E)>, Fault> {
        match &self.status {
            SyncStatus::Failed(fault) => Err(fault.clone()),
            SyncStatus::Synced | SyncStatus::Listing => Ok(self.items.values()),
        }
    }

    fn read(&self) -> Result<Vec<Arc<T>>, Fault> {
        Ok(self.entries()?.map(|(object, _)| object.clone()).collect())
    }
}

impl Stores {
    /// Whether [`Self::view`] may be called: every list has ended, or the view would fail anyway.
    pub fn can_answer(&self) -> bool {
        let is_listing = self.nodes.is_listing() || self.pods.is_listing() || self.budgets.is_listing();
        !is_listing || self.nodes.has_failed() || self.pods.has_failed()
    }

    pub fn view(&self) -> Result<KubeView, Fault> {
        let (nodes, pods) = (self.nodes.read()?, self.pods.read()?);
        // Budgets are optional, since the API server enforces them whether or not we can read them.
        let budgets = self.budgets.read().ok();
        Ok(KubeView { nodes, pods, budgets, ..KubeView::default() })
    }

    pub fn scheduling(&self) -> Result<Scheduling, Fault> {
        let mut scheduling = Scheduling::default();
        scheduling.pods = self.pods.entries()?.cloned().collect();
        for (node, allocatable) in self.nodes.entries()? {
            scheduling.allocatable.insert(node.name.clone(), allocatable.clone());
        }
        Ok(scheduling)
    }
}

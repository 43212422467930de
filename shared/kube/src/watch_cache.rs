//! A cache of Nodes, pods and budgets, which one reflector for each kind keeps current.

use std::sync::atomic::{AtomicU64, Ordering};

use kops_model::{Fault, KubeView, scheduling::Scheduling};
use tokio::{sync::watch, task::JoinSet};

use crate::{
    client::Client,
    reflector::Reflector,
    store::Stores,
    wire::{WireBudget, WireNode, WirePod},
};

/// A live copy of the cluster's Nodes, pods and disruption budgets. Dropping it ends its tasks.
pub struct WatchCache {
    client: Client,
    stores: watch::Sender<Stores>,
    /// What [`Stores::changes`] was at the last call of [`Self::view`].
    changes_seen: AtomicU64,
    resync: watch::Sender<()>,
    _tasks: JoinSet<()>,
}

impl WatchCache {
    /// Starts to fill the cache, in tasks on the current runtime.
    pub fn start(client: Client) -> Self {
        Self::start_with(client, Reflector::run)
    }

    /// Like [`WatchCache::start`], and much faster on a large cluster. Its pods may be stale at first, so never
    /// base a disruption on them.
    pub fn start_for_preview(client: Client) -> Self {
        Self::start_with(client, Reflector::run_for_preview)
    }

    fn start_with<F: Future<Output = ()> + Send + 'static>(
        client: Client,
        run_pods: fn(Reflector<WirePod>) -> F,
    ) -> Self {
        let (stores, resync) = (watch::Sender::default(), watch::Sender::default());
        let nodes = Reflector::<WireNode>::new(&client, &stores, |stores| &mut stores.nodes, &resync);
        let pods = Reflector::<WirePod>::new(&client, &stores, |stores| &mut stores.pods, &resync);
        let budgets = Reflector::<WireBudget>::new(&client, &stores, |stores| &mut stores.budgets, &resync);
        let mut tasks = JoinSet::new();
        tasks.spawn(nodes.run());
        tasks.spawn(run_pods(pods));
        tasks.spawn(budgets.run());
        Self { client, stores, changes_seen: AtomicU64::new(0), resync, _tasks: tasks }
    }

    /// The Nodes, pods and budgets. Budgets are absent while they cannot be read.
    ///
    /// Waits for lists that are under way, which time out if they stall. Fails while Nodes or pods cannot
    /// be read.
    pub async fn view(&self) -> Result<KubeView, Fault> {
        self.read(|stores| {
            self.changes_seen.store(stores.changes, Ordering::Relaxed);
            stores.view()
        })
        .await
    }

    /// What each pod needs and each Node offers. It waits and fails as [`Self::view`] does.
    pub async fn scheduling(&self) -> Result<Scheduling, Fault> {
        self.read(Stores::scheduling).await
    }

    async fn read<T>(&self, read: impl FnOnce(&Stores) -> T) -> T {
        let mut receiver = self.stores.subscribe();
        loop {
            {
                let stores = receiver.borrow_and_update();
                if stores.can_answer() {
                    return read(&stores);
                }
            }
            // We hold the sender, so the channel cannot close.
            _ = receiver.changed().await;
        }
    }

    /// Resolves once an object has changed since the last [`Self::view`], or a kind has become readable or
    /// unreadable. It has no timeout.
    pub async fn changed(&self) {
        let has_changed = |stores: &Stores| stores.changes != self.changes_seen.load(Ordering::Relaxed);
        _ = self.stores.subscribe().wait_for(has_changed).await;
    }

    /// Makes every watch reconnect now, and every kind that is polled be listed now.
    pub fn resync(&self) {
        self.client.drop_connections();
        self.resync.send_replace(());
    }
}

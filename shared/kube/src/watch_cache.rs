//! Caches of Nodes, pods and budgets, kept current by watches, or by lists where we may not watch.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use kops_model::{Fault, FaultKind, KubeView, budget::Budget, node::Node, pod::Pod};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout},
};

use crate::{
    Client,
    error::{ErrorResponse, RequestError},
    list::{List, ListMode},
    wire::{Resource, WireBudget, WireNode, WirePod},
};

/// Watches are short, because only their ending on time shows that a quiet connection is alive.
const WATCH: Duration = Duration::from_secs(20);
const WATCH_LIMIT: Duration = Duration::from_secs(23);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_secs(2);
/// An API server that is starting denies what it later allows, so a denial is tested again.
const DENIAL_LASTS: Duration = Duration::from_secs(30);

/// A live copy of what a roll looks at. Dropping it ends its tasks.
pub struct WatchCache {
    client: Client,
    state: watch::Sender<State>,
    /// The count of changes at the last view.
    viewed: AtomicU64,
    resync: watch::Sender<()>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct State {
    changes: u64,
    nodes: Cache<Node>,
    pods: Cache<Pod>,
    budgets: Cache<Budget>,
}

#[derive(Default)]
struct Cache<T> {
    items: BTreeMap<String, Arc<T>>,
    health: Health,
}

#[derive(Default)]
enum Health {
    #[default]
    Listing,
    Current,
    Broken(Fault),
}

impl<T> Cache<T> {
    fn read(&self) -> Result<Vec<Arc<T>>, Fault> {
        match &self.health {
            Health::Broken(fault) => Err(fault.clone()),
            Health::Current | Health::Listing => Ok(self.items.values().cloned().collect()),
        }
    }
}

impl State {
    /// The view or why there is none, unless a list has yet to end.
    fn view(&self) -> Option<Result<KubeView, Fault>> {
        let healths = [&self.nodes.health, &self.pods.health, &self.budgets.health];
        let broken = healths[..2].iter().any(|health| matches!(health, Health::Broken(_)));
        let listing = healths.iter().any(|health| matches!(health, Health::Listing));
        (broken || !listing).then(|| {
            let (nodes, pods) = (self.nodes.read()?, self.pods.read()?);
            // Budgets are optional, since the API server enforces them whether or not we see them.
            let budgets = self.budgets.read().ok();
            Ok(KubeView { nodes, pods, budgets, ..KubeView::default() })
        })
    }
}

impl WatchCache {
    /// Starts to fill the caches, on the current runtime.
    pub fn start(client: Client) -> Self {
        let (state, resync) = (watch::Sender::default(), watch::Sender::default());
        let mut tasks = JoinSet::new();
        tasks.spawn(
            Follower::<WireNode>::new(&client, &state, |state| &mut state.nodes).run(resync.subscribe()),
        );
        tasks.spawn(
            Follower::<WirePod>::new(&client, &state, |state| &mut state.pods).run(resync.subscribe()),
        );
        tasks.spawn(
            Follower::<WireBudget>::new(&client, &state, |state| &mut state.budgets).run(resync.subscribe()),
        );
        Self { client, state, viewed: AtomicU64::new(0), resync, _tasks: tasks }
    }

    /// The Nodes, pods and budgets. Budgets are absent while they cannot be read.
    ///
    /// Waits for lists that are under way, which fail when they stall. Fails while Nodes or pods cannot be read.
    pub async fn view(&self) -> Result<KubeView, Fault> {
        let mut changes = self.state.subscribe();
        loop {
            {
                let state = changes.borrow_and_update();
                if let Some(view) = state.view() {
                    self.viewed.store(state.changes, Ordering::Relaxed);
                    return view;
                }
            }
            // We hold the sender, so the channel cannot close.
            _ = changes.changed().await;
        }
    }

    /// Resolves once an object or a cache's health has changed since the last view. Has no deadline.
    pub async fn changed(&self) {
        _ = self
            .state
            .subscribe()
            .wait_for(|state| state.changes != self.viewed.load(Ordering::Relaxed))
            .await;
    }

    /// Makes every watch connect afresh, and every cache that polls list now.
    pub fn resync(&self) {
        self.client.drop_connections();
        self.resync.send_replace(());
    }
}

/// Keeps one cache current.
struct Follower<R: Resource> {
    client: Client,
    state: watch::Sender<State>,
    cache: fn(&mut State) -> &mut Cache<R::Model>,
    /// Where a watch resumes. Absent when a list is due.
    version: Option<String>,
}

impl<R: Resource> Follower<R> {
    fn new(
        client: &Client,
        state: &watch::Sender<State>,
        cache: fn(&mut State) -> &mut Cache<R::Model>,
    ) -> Self {
        Self { client: client.clone(), state: state.clone(), cache, version: None }
    }

    async fn run(mut self, mut resync: watch::Receiver<()>) {
        let (mut backoff, mut reading) = (SHORTEST_PAUSE, ListMode::Consistent);
        let (mut watch_from, mut poll) = (Instant::now(), POLL);
        loop {
            let started = Instant::now();
            let listing = self.version.is_none();
            let outcome = if listing {
                // Once there is something to serve, retries would hide an outage.
                self.list(std::mem::replace(&mut reading, ListMode::ConsistentWithoutRetry)).await
            } else {
                tokio::select! {
                    outcome = self.watch() => outcome,
                    Ok(()) = resync.changed() => continue,
                }
            };
            let mut pause = backoff;
            match outcome {
                Ok(()) if listing => {
                    poll = POLL.max(2 * started.elapsed());
                    if started >= watch_from {
                        continue;
                    }
                    (self.version, pause) = (None, poll);
                }
                Ok(()) if started.elapsed() > LONGEST_PAUSE => {
                    backoff = SHORTEST_PAUSE;
                    continue;
                }
                Ok(()) => {}
                Err(failure) => match failure.status() {
                    Some(403) if !listing => {
                        (self.version, watch_from, pause) = (None, started + DENIAL_LASTS, poll)
                    }
                    Some(410) if !listing => {
                        self.version = None;
                        self.set_health(Health::Listing);
                    }
                    // The next request has new credentials, and tells whether they are any better.
                    Some(401) if backoff == SHORTEST_PAUSE => {}
                    code => {
                        // 504: our version is ahead of the server's, as after etcd is restored.
                        self.version
                            .take_if(|_| code == Some(504) || failure.fault.kind == FaultKind::Rejected);
                        self.set_health(Health::Broken(failure.fault));
                        if started.elapsed() > LONGEST_PAUSE {
                            (pause, backoff) = (SHORTEST_PAUSE, SHORTEST_PAUSE);
                        }
                    }
                },
            }
            backoff = if pause > backoff { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * backoff) };
            _ = timeout(pause, resync.changed()).await;
        }
    }

    /// Runs `change`, which says whether it changed anything.
    fn update(&self, change: impl FnOnce(&mut Cache<R::Model>) -> bool) {
        self.state.send_if_modified(|state| {
            let changed = change((self.cache)(state));
            state.changes += u64::from(changed);
            changed
        });
    }

    fn set_health(&self, health: Health) {
        self.update(|cache| match (std::mem::replace(&mut cache.health, health), &cache.health) {
            (Health::Current, Health::Current) => false,
            (Health::Broken(old), Health::Broken(new)) => old.kind != new.kind,
            _ => true,
        });
    }

    async fn list(&mut self, reading: ListMode<'_>) -> Result<(), RequestError> {
        let keep = |item: R| Some((item.key(), item.into_model(self.client.interner())));
        let List { items, resource_version: version } =
            self.client.list(&self.client.list_request::<R>(), reading, keep).await?;
        let items = BTreeMap::from_iter(items);
        self.update(|cache| std::mem::replace(&mut cache.items, items) != cache.items);
        self.set_health(Health::Current);
        self.version = Some(version);
        Ok(())
    }

    async fn watch(&mut self) -> Result<(), RequestError> {
        let client = self.client.clone();
        let call = (client.get_request(format!("watch {}", R::PLURAL), R::PATH))
            .query("watch", "true")
            .query("resourceVersion", self.version.as_deref().unwrap_or_default())
            .query("allowWatchBookmarks", "true")
            .query("timeoutSeconds", &WATCH.as_secs().to_string());
        let answer = client.send(&call).await?.with_body_timeout(WATCH_LIMIT);
        self.set_health(Health::Current);
        let take = |line: &[u8]| {
            let refusal = self.apply(line).map_err(|error| RequestError::malformed(&call.step, error))?;
            refusal.map_or(Ok(()), |refusal| Err(RequestError::from_response(&call.step, refusal)))
        };
        answer.for_each_line(take).await
    }

    /// Applies one event, or returns the error that it carries.
    fn apply(&mut self, line: &[u8]) -> serde_json::Result<Option<ErrorResponse>> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }

        let event: Event = serde_json::from_slice(line)?;
        if event.r#type == "ERROR" {
            return serde_json::from_str(event.object.get()).map(Some);
        }
        let object: R = serde_json::from_str(event.object.get())?;
        let key = object.key();
        self.version = Some(object.resource_version().into());
        match event.r#type {
            "ADDED" | "MODIFIED" => {
                let new = object.into_model(self.client.interner());
                self.update(|cache| cache.items.insert(key, new.clone()) != Some(new));
            }
            "DELETED" => self.update(|cache| cache.items.remove(&key).is_some()),
            _ => {}
        }
        Ok(None)
    }
}

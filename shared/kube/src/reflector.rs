//! Keeps one store of the watch cache current: it lists, then watches, and polls if it may not watch.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use kops_model::FaultKind;
use kops_retry::Backoff;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    client::Client,
    error::{ErrorResponse, RequestError},
    list::ListMode,
    store::{Store, Stores, SyncStatus},
    wire::{PodListReader, Resource, WirePod},
};

/// The API server is asked to end each watch after this long. A connection that is dead looks like one
/// that is quiet, so only a watch that ends on time shows that it is alive.
const WATCH_DURATION: Duration = Duration::from_secs(20);
const WATCH_TIMEOUT: Duration = Duration::from_secs(23);
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// An API server that is starting forbids what it later allows, so a watch is tried again after this long.
const FORBIDDEN_WATCH_RETRY: Duration = Duration::from_secs(30);

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// The request that a reflector makes next.
enum State {
    /// The only list that is retried. Once the store has been filled, retries would hide an outage.
    InitialList,
    /// A list that follows a failure, or a resource version that has expired.
    Relist,
    Watch {
        resource_version: String,
    },
    /// Watching was forbidden, so lists take its place for a while.
    Poll {
        until: Instant,
    },
}

/// How long a reflector waits before its next request.
enum Pause {
    None,
    Backoff,
    PollInterval,
}

pub(crate) struct Reflector<R: Resource> {
    client: Client,
    stores: watch::Sender<Stores>,
    own_store: fn(&mut Stores) -> &mut Store<R::Model, R::Extra>,
    /// Ends the current watch or pause.
    resync: watch::Receiver<()>,
    /// `None` unless the recent requests have failed or ended at once.
    backoff: Option<Backoff>,
    /// At least twice as long as the last list took, so that polling does not keep a large cluster busy.
    poll_interval: Duration,
}

impl<R: Resource> Reflector<R> {
    pub fn new(
        client: &Client,
        stores: &watch::Sender<Stores>,
        own_store: fn(&mut Stores) -> &mut Store<R::Model, R::Extra>,
        resync: &watch::Sender<()>,
    ) -> Self {
        Self {
            client: client.clone(),
            stores: stores.clone(),
            own_store,
            resync: resync.subscribe(),
            backoff: None,
            poll_interval: MIN_POLL_INTERVAL,
        }
    }

    /// Runs until its task is dropped.
    pub async fn run(self) {
        self.run_from(State::InitialList).await;
    }

    async fn run_from(mut self, mut state: State) {
        loop {
            let (next, pause) = self.step(state).await;
            state = next;
            self.pause(pause).await;
        }
    }

    /// Makes one list or one watch.
    async fn step(&mut self, state: State) -> (State, Pause) {
        let started = Instant::now();
        match state {
            State::InitialList => self.list_step(ListMode::Consistent, started).await,
            State::Relist => self.list_step(ListMode::ConsistentWithoutRetry, started).await,
            State::Watch { resource_version } => self.watch_step(resource_version, started).await,
            State::Poll { until } => match self.list(ListMode::ConsistentWithoutRetry).await {
                Ok(resource_version) if started >= until => (State::Watch { resource_version }, Pause::None),
                Ok(_) => (State::Poll { until }, Pause::PollInterval),
                Err(error) => {
                    self.report_error(error, started);
                    (State::Poll { until }, Pause::Backoff)
                }
            },
        }
    }

    async fn list_step(&mut self, mode: ListMode<'_>, started: Instant) -> (State, Pause) {
        match self.list(mode).await {
            Ok(resource_version) => (State::Watch { resource_version }, Pause::None),
            Err(error) => {
                self.report_error(error, started);
                (State::Relist, Pause::Backoff)
            }
        }
    }

    async fn watch_step(&mut self, mut resource_version: String, started: Instant) -> (State, Pause) {
        let mut resync = self.resync.clone();
        let result = tokio::select! {
            result = self.watch(&mut resource_version) => result,
            Ok(()) = resync.changed() => {
                self.resync = resync;
                return (State::Watch { resource_version }, Pause::None);
            }
        };
        let error = match result {
            Ok(()) if started.elapsed() > MAX_BACKOFF => {
                self.backoff = None;
                return (State::Watch { resource_version }, Pause::None);
            }
            // Without a pause, a server that ends every watch at once would be flooded.
            Ok(()) => return (State::Watch { resource_version }, Pause::Backoff),
            Err(error) => error,
        };
        match error.status() {
            Some(403) => (State::Poll { until: started + FORBIDDEN_WATCH_RETRY }, Pause::PollInterval),
            Some(410) => {
                self.set_status(SyncStatus::Listing);
                (State::Relist, Pause::Backoff)
            }
            status => {
                // A 504 means that our version is ahead of the server's, as it is after etcd is restored.
                let must_relist = status == Some(504) || error.fault.kind == FaultKind::Rejected;
                self.report_error(error, started);
                (if must_relist { State::Relist } else { State::Watch { resource_version } }, Pause::Backoff)
            }
        }
    }

    /// Marks the store as failed, so that readers do not take its items for current.
    fn report_error(&mut self, error: RequestError, started: Instant) {
        // A first 401 is not reported. The next request has new credentials, and shows whether they work.
        if error.status() == Some(401) && self.backoff.is_none() {
            return;
        }
        self.set_status(SyncStatus::Failed(error.fault));
        if started.elapsed() > MAX_BACKOFF {
            self.backoff = None;
        }
    }

    async fn pause(&mut self, pause: Pause) {
        let duration = match pause {
            Pause::None => return,
            Pause::Backoff => {
                let backoff = self.backoff.get_or_insert_with(|| Backoff::new(MIN_BACKOFF, MAX_BACKOFF));
                backoff.next_pause().unwrap_or(MAX_BACKOFF)
            }
            Pause::PollInterval => {
                self.backoff = None;
                self.poll_interval
            }
        };
        _ = timeout(duration, self.resync.changed()).await;
    }

    /// Replaces the store's items, and returns the resource version of the list.
    async fn list(&mut self, mode: ListMode<'_>) -> Result<String, RequestError> {
        let started = Instant::now();
        let convert = |object: R| Some((object.key(), self.entry(object)));
        let list = self.client.list(&self.client.list_request::<R>(), mode, convert).await?;
        let items = BTreeMap::from_iter(list.items);
        self.update_store(|store| mem::replace(&mut store.items, items) != store.items);
        self.set_status(SyncStatus::Synced);
        self.poll_interval = MIN_POLL_INTERVAL.max(2 * started.elapsed());
        Ok(list.resource_version)
    }

    /// Applies events until the watch ends, and advances `resource_version` with each.
    async fn watch(&self, resource_version: &mut String) -> Result<(), RequestError> {
        let request = self
            .client
            .get_request(format!("watch {}", R::PLURAL), R::PATH)
            .query("watch", "true")
            .query("resourceVersion", resource_version)
            .query("allowWatchBookmarks", "true")
            .query("timeoutSeconds", &WATCH_DURATION.as_secs().to_string());
        let response = self.client.send(&request).await?.with_body_timeout(WATCH_TIMEOUT);
        self.set_status(SyncStatus::Synced);
        let on_line = |line: &[u8]| {
            *resource_version = self.apply_event(&request.step, line)?;
            Ok(())
        };
        response.for_each_line(on_line).await
    }

    /// Returns the event's resource version. Fails for an `ERROR` event.
    fn apply_event(&self, step: &str, line: &[u8]) -> Result<String, RequestError> {
        #[derive(Deserialize)]
        struct WatchEvent<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }

        let malformed = |error: serde_json::Error| RequestError::malformed(step, error);
        let event: WatchEvent = serde_json::from_slice(line).map_err(malformed)?;
        if event.r#type == "ERROR" {
            let status: ErrorResponse = serde_json::from_str(event.object.get()).map_err(malformed)?;
            return Err(RequestError::from_response(step, status));
        }
        let object: R = serde_json::from_str(event.object.get()).map_err(malformed)?;
        let (key, resource_version) = (object.key(), object.resource_version().to_owned());
        match event.r#type {
            "ADDED" | "MODIFIED" => {
                let new = self.entry(object);
                self.update_store(|store| store.items.insert(key, new.clone()) != Some(new));
            }
            "DELETED" => self.update_store(|store| store.items.remove(&key).is_some()),
            // A bookmark carries only the resource version.
            _ => {}
        }
        Ok(resource_version)
    }

    fn entry(&self, mut object: R) -> (Arc<R::Model>, R::Extra) {
        let extra = object.take_extra(self.client.interner());
        (object.into_model(self.client.interner()), extra)
    }

    fn set_status(&self, status: SyncStatus) {
        self.update_store(|store| store.set_status(status));
    }

    /// Runs `update`, and wakes the readers if it returns true.
    fn update_store(&self, update: impl FnOnce(&mut Store<R::Model, R::Extra>) -> bool) {
        self.stores.send_if_modified(|stores| {
            let has_changed = update((self.own_store)(stores));
            stores.changes += u64::from(has_changed);
            has_changed
        });
    }
}

impl Reflector<WirePod> {
    /// Like [`Reflector::run`], but the first list comes from the API server's cache, as protobuf. If that
    /// fails for any reason, the usual list follows and says why.
    pub async fn run_for_preview(self) {
        let state = match self.list_from_cache().await {
            Some(resource_version) => State::Watch { resource_version },
            None => State::InitialList,
        };
        self.run_from(state).await;
    }

    async fn list_from_cache(&self) -> Option<String> {
        let request = self.client.list_request::<WirePod>().accept(PROTOBUF).query("resourceVersion", "0");
        let mut response = self.client.send(&request).await.ok()?;
        let (mut reader, mut items) = (PodListReader::default(), Vec::new());
        while let Some(chunk) = response.chunk().await.ok()? {
            reader.feed(&chunk, &mut |pod| items.push((pod.key(), self.entry(pod))))?;
        }
        let resource_version = reader.finish()?;
        self.update_store(|store| {
            store.items = items.into_iter().collect();
            store.set_status(SyncStatus::Synced)
        });
        Some(resource_version)
    }
}

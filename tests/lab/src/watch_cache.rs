//! A local copy of one collection, kept fresh by a watch.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use http::Request;
use http_body_util::{BodyExt, Full};
use serde_json::Value;

use crate::Locked;
use crate::client::{Client, Object};

/// Is called with the object before and after each change; `Null` stands for absent.
type Listener = Box<dyn Fn(&Value, &Value) + Send>;

#[derive(Default)]
pub(crate) struct WatchCache {
    by_uid: Mutex<BTreeMap<String, Arc<Value>>>,
    listeners: Mutex<Vec<Listener>>,
    /// The newest version that every listener has been told of.
    version: AtomicU64,
}

impl WatchCache {
    /// Follows `path` for as long as the runtime lives.
    pub fn follow(client: &Client, path: &'static str) -> Arc<Self> {
        let cache = Arc::new(Self::default());
        let (this, client) = (cache.clone(), client.clone());
        tokio::spawn(async move {
            loop {
                let _ = this.list_and_watch(&client, path).await;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        });
        cache
    }

    /// Listeners run in order of the changes, and see the copy as it is right after each.
    pub fn listen(&self, listener: impl Fn(&Value, &Value) + Send + 'static) {
        self.listeners.locked().push(Box::new(listener));
    }

    pub fn matching(&self, wanted: impl Fn(&Value) -> bool) -> Vec<Arc<Value>> {
        let all: Vec<_> = self.by_uid.locked().values().cloned().collect();
        all.into_iter().filter(|object| wanted(object)).collect()
    }

    /// Whether the watch has caught up with all that a list returned.
    pub fn has_seen(&self, objects: &[Value]) -> bool {
        objects.iter().all(|object| version_of(object) <= self.version.load(Ordering::SeqCst))
    }

    async fn list_and_watch(&self, client: &Client, path: &str) -> Result<()> {
        let list = client.get(path).await?;
        let listed = |uid: &Value| list["items"].each().any(|item| item["metadata"]["uid"] == *uid);
        for gone in self.matching(|object| !listed(&object["metadata"]["uid"])) {
            self.change((*gone).clone(), true);
        }
        list["items"].each().for_each(|item| self.change(item.clone(), false));

        let version = list["metadata"]["resourceVersion"].text();
        let watch = format!("{path}?watch=true&timeoutSeconds=86400&resourceVersion={version}");
        let response = client.send(Request::get(watch).body(Full::default())?).await?;
        ensure!(response.status().is_success(), "the watch of {path} was refused");
        let (mut body, mut pending) = (response.into_body(), Vec::new());
        while let Some(frame) = body.frame().await {
            pending.extend_from_slice(&frame?.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
                let mut event: Value = serde_json::from_slice(&pending[..end])?;
                pending.drain(..=end);
                let object = event["object"].take();
                match event["type"].text() {
                    "ERROR" => bail!("the watch of {path} failed: {object}"),
                    kind => self.change(object, kind == "DELETED"),
                }
            }
        }
        Ok(())
    }

    fn change(&self, mut object: Value, deleted: bool) {
        object["metadata"]["managedFields"].take();
        let uid = object["metadata"]["uid"].text().to_owned();
        let version = version_of(&object);
        let new = Arc::new(if deleted { Value::Null } else { object });
        let old = if deleted {
            self.by_uid.locked().remove(&uid)
        } else {
            self.by_uid.locked().insert(uid, new.clone())
        };
        for listener in self.listeners.locked().iter() {
            listener(old.as_deref().unwrap_or(&Value::Null), &new);
        }
        self.version.fetch_max(version, Ordering::SeqCst);
    }
}

/// With one etcd behind the API server, resource versions are ordered numbers.
pub(crate) fn version_of(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].text().parse().unwrap_or_default()
}

//! Builds and reads the JSON of a resource, in the shape of AWS' API.

use futures::{StreamExt, stream};
use kops_model::FaultKind;
use serde_json::Value;

use crate::{
    Resource,
    aws::{MAX_CONCURRENT_CALLS, client::Failure},
};

impl Resource {
    /// `id` names the field of `raw` that holds the id.
    pub(super) fn new(id: &str, mut raw: Value) -> Self {
        normalize(&mut raw);
        Self { id: raw[id].as_str().unwrap_or_default().to_owned(), raw }
    }

    pub(super) fn list(&self, key: &str) -> impl Iterator<Item = &Value> {
        self.raw[key].as_array().into_iter().flatten()
    }

    pub(super) fn tag(&self, key: &str) -> Option<&str> {
        let tag = self.list("Tags").chain(self.list("TagSet")).find(|tag| tag["Key"] == key)?;
        Some(tag["Value"].as_str().unwrap_or_default())
    }
}

/// Drops empty fields and sorts tags. Says whether anything is left.
fn normalize(value: &mut Value) -> bool {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| normalize(value));
            !fields.is_empty()
        }
        Value::Array(items) => {
            items.retain_mut(normalize);
            items.sort_by(|a, b| a["Key"].as_str().cmp(&b["Key"].as_str()));
            !items.is_empty()
        }
        Value::Null => false,
        Value::String(_) | Value::Bool(_) | Value::Number(_) => true,
    }
}

pub(super) type Found = Result<Vec<Resource>, Failure>;

pub(super) fn json_list<T>(items: impl IntoIterator<Item = T>, show: impl Fn(T) -> Value) -> Value {
    items.into_iter().map(show).collect()
}

/// Asks one thing about each of `parents`. One that was deleted meanwhile is left out.
pub(super) async fn for_each_parent<F: Future<Output = Result<Resource, Failure>>>(
    parents: Vec<Resource>,
    ask: impl Fn(Resource) -> F,
) -> Found {
    let answers: Vec<_> =
        stream::iter(parents).map(ask).buffer_unordered(MAX_CONCURRENT_CALLS).collect().await;
    answers
        .into_iter()
        .filter(|answer| !matches!(answer, Err(failure) if failure.kind == FaultKind::NotFound))
        .collect()
}

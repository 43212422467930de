//! What the wire types of different kinds have in common.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, de::DeserializeOwned};

use super::interner::Interner;

/// A kind of object that is listed and watched across the cluster.
pub trait Resource: DeserializeOwned + Send + 'static {
    /// The model's type for this kind.
    type Model: PartialEq + Send + Sync;
    /// What the watch cache keeps beside the model, for which the model has no field.
    type Extra: Clone + PartialEq + Send + Sync;
    /// The kind's name in messages.
    const PLURAL: &str;
    /// The path that lists the kind across namespaces.
    const PATH: &str;

    /// What identifies the object in a cache: `namespace/name`, or the name alone.
    fn key(&self) -> String;
    fn resource_version(&self) -> &str;
    /// Takes out what [`Resource::into_model`] does not need.
    fn take_extra(&mut self, interner: &Interner) -> Self::Extra;
    fn into_model(self, interner: &Interner) -> Arc<Self::Model>;
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub deletion_timestamp: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Container {
    pub image: String,
}

#[cfg(test)]
pub fn model_from_json<R: Resource>(object: serde_json::Value) -> Arc<R::Model> {
    serde_json::from_value::<R>(object).unwrap().into_model(&Interner::default())
}

//! Lets a cluster's state store and its cloud share one login.

use std::sync::{Arc, Mutex, PoisonError};

/// The user's session with each cloud, loaded on first use. Clones share the sessions.
///
/// Without this, a credential process that asks for a code would ask twice.
#[derive(Debug, Clone, Default)]
pub struct Sessions(Arc<Mutex<http::Extensions>>);

impl Sessions {
    /// The one value of type `T`. Each cloud keeps its session in a type of its own.
    pub(crate) fn slot<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default::<Arc<T>>().clone()
    }
}

//! Saves memory by sharing what many pods have in common.

use std::{
    collections::HashSet,
    hash::Hash,
    sync::{Arc, Mutex, PoisonError},
};

use kops_model::{NodeName, pod::PodTemplate, scheduling::PodNeeds};

/// Well above the 5,000 Nodes that a cluster can have at one time.
const MAX_NODE_NAMES: usize = 16_384;

/// Hands out one shared copy of equal pod templates, pod needs and Node names.
#[derive(Default)]
pub struct Interner(Mutex<Interned>);

#[derive(Default)]
struct Interned {
    templates: Shared<PodTemplate>,
    needs: Shared<PodNeeds>,
    nodes: HashSet<NodeName>,
}

#[derive(Default)]
struct Shared<T> {
    values: HashSet<Arc<T>>,
    /// When there are this many values, those that no pod uses any more are dropped.
    prune_at: usize,
}

impl<T: Eq + Hash> Shared<T> {
    fn share(&mut self, value: T) -> Arc<T> {
        if self.values.len() >= self.prune_at {
            self.values.retain(|known| Arc::strong_count(known) > 1);
            self.prune_at = 2 * self.values.len() + 256;
        }
        get_or_insert(&mut self.values, Arc::new(value))
    }
}

impl Interner {
    pub(super) fn intern(
        &self,
        template: PodTemplate,
        node: Option<NodeName>,
    ) -> (Arc<PodTemplate>, Option<NodeName>) {
        let interned = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if interned.nodes.len() >= MAX_NODE_NAMES {
            interned.nodes.clear();
        }
        (interned.templates.share(template), node.map(|name| get_or_insert(&mut interned.nodes, name)))
    }

    pub(super) fn intern_needs(&self, needs: PodNeeds) -> Arc<PodNeeds> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).needs.share(needs)
    }
}

fn get_or_insert<T: Clone + Eq + Hash>(set: &mut HashSet<T>, value: T) -> T {
    if let Some(known) = set.get(&value) {
        return known.clone();
    }
    set.insert(value.clone());
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_are_shared_while_in_use_and_then_dropped() {
        let interner = Interner::default();
        let intern = |n: u32| {
            interner.intern(PodTemplate { namespace: n.to_string(), ..PodTemplate::default() }, None).0
        };
        let kept = intern(0);
        (1..2000).for_each(|n| drop(intern(n)));
        assert!(Arc::ptr_eq(&kept, &intern(0)));
        assert!(interner.0.lock().unwrap().templates.values.len() < 300);
    }
}

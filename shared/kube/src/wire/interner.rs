//! Saves memory by sharing what many pods have in common.

use std::{
    collections::HashSet,
    hash::Hash,
    sync::{Arc, Mutex, PoisonError},
};

use kops_model::{NodeName, pod::PodTemplate};

/// Well above the 5,000 Nodes that a cluster can have at one time.
const MAX_NODE_NAMES: usize = 16_384;

/// Hands out one shared copy of equal pod templates, and of equal Node names.
#[derive(Default)]
pub struct Interner(Mutex<Interned>);

#[derive(Default)]
struct Interned {
    templates: HashSet<Arc<PodTemplate>>,
    /// When there are this many templates, those that no pod uses any more are dropped.
    prune_at: usize,
    nodes: HashSet<NodeName>,
}

impl Interner {
    pub(super) fn intern(
        &self,
        template: PodTemplate,
        node: Option<NodeName>,
    ) -> (Arc<PodTemplate>, Option<NodeName>) {
        let interned = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if interned.templates.len() >= interned.prune_at {
            interned.templates.retain(|known| Arc::strong_count(known) > 1);
            interned.prune_at = 2 * interned.templates.len() + 256;
        }
        if interned.nodes.len() >= MAX_NODE_NAMES {
            interned.nodes.clear();
        }
        (
            get_or_insert(&mut interned.templates, Arc::new(template)),
            node.map(|name| get_or_insert(&mut interned.nodes, name)),
        )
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
        assert!(interner.0.lock().unwrap().templates.len() < 300);
    }
}

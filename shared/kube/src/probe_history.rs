//! What earlier probes of the API servers have shown. The same response can mean different things,
//! depending on whether the server has answered before.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use kops_model::NodeName;
use tokio::time::Instant;

/// A probe that timed out gets the full timeout again after this long, in case the port is only slow.
const TIMEOUT_REMEMBERED_FOR: Duration = Duration::from_mins(2);

/// The results of earlier probes. Clones share them.
#[derive(Clone, Default)]
pub struct ProbeHistory(Arc<Mutex<History>>);

#[derive(Default)]
struct History {
    /// Whether the API server has ever allowed us to use the pod proxy.
    was_authorized: bool,
    nodes: BTreeMap<NodeName, NodeHistory>,
}

#[derive(Default, Clone, Copy)]
pub(crate) struct NodeHistory {
    /// Whether the node's sidecar has ever answered, ready or not.
    pub has_answered: bool,
    /// When a probe last used up the full timeout.
    timed_out_at: Option<Instant>,
    /// Whether the port has ever seemed closed. This affects only how long a probe waits.
    seemed_closed: bool,
    outage: Outage,
}

/// What the node's Lease has shown since the sidecar last answered.
#[derive(Default, Clone, Copy, PartialEq)]
enum Outage {
    #[default]
    None,
    /// The sidecar is unreachable, and the Lease still has the renew time that it had at first.
    NotRenewedSince(Timestamp),
    /// The sidecar is unreachable, but the kubelet has renewed the Lease, so the machine is alive.
    Renewed,
}

impl NodeHistory {
    pub fn timed_out_recently(&self) -> bool {
        self.timed_out_at.is_some_and(|time| time.elapsed() < TIMEOUT_REMEMBERED_FOR)
    }

    /// A server that has answered before has more likely died than had its port closed.
    pub fn may_have_died(&self) -> bool {
        self.has_answered && self.outage != Outage::Renewed
    }
}

impl History {
    fn node(&mut self, name: &NodeName) -> &mut NodeHistory {
        self.nodes.entry(name.clone()).or_default()
    }

    fn record_answer(&mut self, name: &NodeName) -> &mut NodeHistory {
        self.was_authorized = true;
        let node = self.node(name);
        node.has_answered = true;
        // A renewal during an earlier outage says nothing about the next one.
        node.outage = Outage::None;
        node
    }
}

impl ProbeHistory {
    fn lock(&self) -> MutexGuard<'_, History> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn of_node(&self, name: &NodeName) -> NodeHistory {
        *self.lock().node(name)
    }

    pub(crate) fn was_authorized(&self) -> bool {
        self.lock().was_authorized
    }

    pub(crate) fn record_authorized(&self) {
        self.lock().was_authorized = true;
    }

    pub(crate) fn record_ready(&self, name: &NodeName) {
        let mut history = self.lock();
        let node = history.record_answer(name);
        // The API server that proxies a probe may reach its own port and no other. So one success does
        // not show that a port which seemed closed is now open, and the short timeout stays.
        if !node.seemed_closed {
            node.timed_out_at = None;
        }
    }

    /// Restores the full timeout, so that a slow answer of "not ready" is not taken for a closed port.
    pub(crate) fn record_not_ready(&self, name: &NodeName) {
        self.lock().record_answer(name).timed_out_at = None;
    }

    pub(crate) fn record_timeout(&self, name: &NodeName) {
        self.lock().node(name).timed_out_at = Some(Instant::now());
    }

    /// Records that the port seems closed while the node's Lease shows `renew_time`.
    pub(crate) fn record_closed_port(&self, name: &NodeName, renew_time: Timestamp) -> NodeHistory {
        let mut history = self.lock();
        let node = history.node(name);
        node.seemed_closed = true;
        node.outage = match node.outage {
            Outage::None => Outage::NotRenewedSince(renew_time),
            Outage::NotRenewedSince(first) if first == renew_time => Outage::NotRenewedSince(first),
            Outage::NotRenewedSince(_) | Outage::Renewed => Outage::Renewed,
        };
        *node
    }
}

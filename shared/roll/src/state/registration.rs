//! What a run knows of one instance's place in one load balancer.

use std::collections::BTreeSet;

use kops_model::{
    InstanceId,
    cloud::{Backend, BackendState},
};
use tokio::time::Instant;

/// One instance in one load balancer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Registration {
    pub(crate) phase: RegistrationPhase,
    /// Whether this run has deregistered it ahead of its drain.
    pub(crate) left_early: bool,
    /// Every port that we have seen it registered on.
    ports: BTreeSet<Option<u16>>,
    /// Whether we first looked for it before any roll had detached or drained the instance.
    watched_from_the_start: bool,
}

/// What we know of a registration beyond the latest reading, which may be stale.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum RegistrationPhase {
    /// This run has done nothing to it.
    #[default]
    Untouched,
    /// We have detached the instance. The cloud deregisters it a little later, and that has not shown yet.
    Detaching,
    /// We have deregistered it, and that has not shown yet.
    Deregistering,
    /// It is draining, or is not registered.
    Out,
    /// We registered it again at this time, and that has not shown yet.
    Registering(Instant),
    /// It was out, and is registered again.
    Back,
}

impl Registration {
    pub(crate) fn new(watched_from_the_start: bool) -> Self {
        Self { watched_from_the_start, ..Self::default() }
    }

    /// Whether we have seen the instance in the load balancer at all.
    pub(crate) fn was_seen(&self) -> bool {
        !self.ports.is_empty()
    }

    /// Whether it was already out before the roll touched it. We then must not put it in.
    pub(crate) fn was_out_before_roll(&self) -> bool {
        self.watched_from_the_start && !self.was_seen()
    }

    /// Whether `backends` have the instance on every port that it had, and not draining.
    pub(crate) fn is_on_all_ports(&self, id: &InstanceId, backends: &[Backend]) -> bool {
        let is_registered = |port: &Option<u16>| {
            backends.iter().any(|it| it.id == *id && it.port == *port && it.state != BackendState::Draining)
        };
        self.was_seen() && self.ports.iter().all(is_registered)
    }

    pub(crate) fn record_ports(&mut self, id: &InstanceId, backends: &[Backend]) {
        self.ports.extend(backends.iter().filter(|backend| backend.id == *id).map(|backend| backend.port));
    }

    /// The backends that put the instance back. If it left before this run began, it gets the ports that
    /// every instance in `peers` has, or else the load balancer's default port.
    pub(crate) fn backends_to_restore(&self, id: &InstanceId, peers: &[Backend]) -> Vec<Backend> {
        let mut ports = self.ports.clone();
        if ports.is_empty() {
            let every_peer_has = |port: &Option<u16>| {
                peers.iter().all(|peer| peers.iter().any(|it| it.id == peer.id && it.port == *port))
            };
            let seen: BTreeSet<_> = peers.iter().map(|backend| backend.port).collect();
            ports = seen.into_iter().filter(every_peer_has).collect();
        }
        if ports.is_empty() {
            ports.insert(None);
        }
        ports
            .into_iter()
            .map(|port| Backend { id: id.clone(), port, state: BackendState::Unhealthy })
            .collect()
    }
}

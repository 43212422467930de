//! Foresees what a roll will change, and which pods and data cannot move.

use kops_model::{Skipped, snapshot::Snapshot};
use kops_provider::Depth;

use crate::{
    blocker::Blocker,
    clients::{Clients, Cluster},
    plan::{Plan, Warning},
};

/// What the forecast adds to a plan.
#[derive(Default)]
pub(super) struct Forecast {
    pub(super) blockers: Vec<Blocker>,
    pub(super) warnings: Vec<Warning>,
    pub(super) skipped: Vec<Skipped>,
}

pub(super) async fn make(
    _clients: Clients<'_, impl Cluster>,
    _plan: &mut Plan,
    _snapshot: &Snapshot,
    _depth: Depth,
) -> Forecast {
    Forecast::default()
}

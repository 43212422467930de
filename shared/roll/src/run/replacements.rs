//! Names the new instance that takes an old one's place, for events, hooks and the report.

use std::cmp::Reverse;

use kops_model::snapshot::{Instance, Snapshot};
use tokio::time::Instant;

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    event::Subject,
    frontend::Frontend,
    report::Replacement,
};

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// Pairs `old` with a new instance of its group, if it has one yet. The pair stays while that one runs.
    pub(super) fn name_replacement(&mut self, snapshot: &Snapshot, old: &Subject) -> Replacement {
        let new = self.find_replacement(snapshot, old);
        self.state.instance_mut(&old.instance).replacement.clone_from(&new);
        Replacement::new(old.clone(), new)
    }

    fn find_replacement(&self, snapshot: &Snapshot, old: &Subject) -> Option<Subject> {
        let (context, group) = (self.context(snapshot, Instant::now()), snapshot.group(&old.group)?);
        let state = self.state.instance(&old.instance);
        let went_before_this_run = !self.plan.initial_instances.contains(&old.instance);
        if !state.surge.has_started() && !state.phase.is_gone() && !went_before_this_run {
            return None;
        }
        // What replaces an instance that a rollback has turned down also takes over from that one's old instance.
        let is_rejected = self.plan.record.rejects(&old.instance);
        let paired_with = |new: &Instance| {
            let mut peers =
                self.state.instances().filter(|(id, _)| self.plan.record.rejects(id) == is_rejected);
            peers
                .find(|(_, it)| it.replacement.as_ref().is_some_and(|it| it.instance == new.id))
                .map(|(id, _)| id)
        };
        let candidates = context.members(group).filter(|it| context.is_replacement(it));
        let free = candidates.filter(|new| paired_with(new).is_none_or(|id| *id == old.instance));
        // Of what earlier runs launched, the youngest are those whose old instances are still there.
        let best = free.min_by_key(|new| {
            let is_from_earlier_run = self.plan.initial_instances.contains(&new.id);
            let fits_run = is_from_earlier_run == state.in_flight_since.is_none();
            let youngest_first = is_from_earlier_run.then_some(Reverse(new.launched));
            (paired_with(new).is_none(), !fits_run, new.node.is_none(), youngest_first, new.launched)
        });
        best.map(|new| Subject::new(group, new))
    }

    /// Adds `replacement` to the report, in place of what that had on the same old instance.
    pub(super) fn remember(&mut self, replacement: &Replacement) {
        self.replacements.retain(|known| known.old.instance != replacement.old.instance);
        self.replacements.push(replacement.clone());
    }
}

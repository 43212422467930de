//! Proves a written group, or undoes it.
//!
//! A node is replaced a second time only if it is seen not to serve. A look that fails says nothing of it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use kops_etcd::{manifest::Layout, member};
use kops_model::{FaultKind, GroupName};
use kops_roll::{
    Policy, Selection,
    event::{Event, Outcome, Summary},
    world::Operator,
};

use super::{
    apply::Migration,
    plan::{GroupPlan, Stage},
};
use crate::sources::View;

/// The pause between two looks.
pub(super) const PAUSE: Duration = Duration::from_secs(2);
/// How often a look that tells nothing is made.
pub(super) const TRIES: u32 = 3;

/// Why a group is not shown to serve etcd from image volumes.
pub(super) enum Doubt {
    Down(String),
    OldLayout,
    Unseen(String),
}

impl Doubt {
    fn of(view: &View, name: &GroupName) -> Option<Self> {
        let pods = || view.pods.iter().filter(|((group, _), _)| group == name).map(|(_, pod)| pod);
        let expected =
            view.snapshot.group(name).map(|group| member::clusters_of(&view.snapshot, group).len());
        match view.why_down(name) {
            Some(Some(why)) => Some(Self::Down(why)),
            Some(None) if pods().any(|pod| pod.layout != Layout::ImageVolumes) => Some(Self::OldLayout),
            Some(None) if Some(pods().count()) == expected => None,
            _ => {
                Some(Self::Unseen(view.errors.first().map_or("a pod is missing".into(), ToString::to_string)))
            }
        }
    }

    pub(super) fn about(&self, name: &GroupName) -> String {
        match self {
            Self::Down(why) => format!("the etcd member of {name} is not serving: {why}"),
            Self::OldLayout => {
                format!("the node of {name} does not run the migrated manifests; has kOps rewritten them?")
            }
            Self::Unseen(why) => format!("the etcd member of {name} cannot be seen: {why}"),
        }
    }
}

/// What must be said whenever a run leaves a group so.
pub(super) fn unproven_note(name: &GroupName) -> String {
    format!(
        "{name} has its new manifests, and etcd has not been proven with them; \
         `migrate --rollback --yes` restores the originals."
    )
}

impl<'a> Migration<'a> {
    /// Deals with the group that a roll has left written and unproven.
    pub(super) async fn settle(&self, group: &'a GroupPlan, summary: &mut Summary) {
        let name = &group.name;
        let left_as_it_is = match summary.outcome {
            Outcome::Refused | Outcome::Error => group.stage == Stage::Begun,
            Outcome::Stopped => self.replaced.get(),
            Outcome::HandedOver => true,
            Outcome::Done | Outcome::Failed => false,
        };
        if left_as_it_is || summary.lock_lost {
            return summary.notes.push(unproven_note(name));
        }
        let mut doubt = None;
        if self.replaced.get() || summary.outcome == Outcome::Done {
            // A roll that had nothing to replace has not waited for a node that still boots.
            let waits = summary.outcome == Outcome::Done;
            let patience = if waits { self.flags.waits.policy().validation_timeout } else { Duration::ZERO };
            match self.stop.or(async { Ok(self.prove(group, patience).await) }).await {
                // A failure of something else is no reason to take down a member that serves.
                Ok(Ok(())) => return,
                Ok(Err(found)) => doubt = Some(found),
                Err(_) => {
                    summary.outcome = Outcome::Stopped;
                    return summary.notes.push(unproven_note(name));
                }
            }
        }
        if let (Outcome::Done, Some(doubt)) = (summary.outcome, &doubt) {
            (summary.outcome, summary.error) = (Outcome::Failed, Some(doubt.about(name)));
        }
        if self.restore(group, &mut summary.notes).await
            && matches!(doubt, Some(Doubt::Down(_) | Doubt::Unseen(_)))
        {
            summary.notes.push(self.replace_again(name).await);
        }
    }

    /// Tries every manifest, and says whether all are the originals now.
    async fn restore(&self, group: &GroupPlan, notes: &mut Vec<String>) -> bool {
        let (name, before) = (&group.name, notes.len());
        if group.manifests.is_empty() {
            notes.push(format!("kOps wrote the manifests of {name}, so there are no originals to restore."));
        }
        for change in &group.manifests {
            notes.extend(change.saved.restore(self.sources).await.err().map(|fault| match fault.kind {
                FaultKind::Conflict => format!("Left {} as someone else wrote it.", change.url),
                _ => format!("{name} is not restored, since we {fault}. Run `migrate --rollback --yes`."),
            }));
        }
        let restored = notes.len() == before;
        notes.extend(restored.then(|| format!("Restored the original manifests of {name}.")));
        restored
    }

    /// Replaces a node that booted with the migrated manifests and does not serve. Says how that went.
    async fn replace_again(&self, name: &GroupName) -> String {
        let cluster = &self.sources.specs.cluster.name;
        let failed = |why: &str| {
            format!(
                "Its node was not replaced again: {why}. If it does not serve, run this, with --cloudonly if \
                 the API is down: kubectl kops-rolling-update --name {cluster} --instance-group {name} --force --yes"
            )
        };
        let view = match self.sources.look().await {
            Ok(view) => view,
            Err(fault) => return failed(&fault.to_string()),
        };
        let group = view.snapshot.group(name).filter(|_| view.snapshot.cloud_seen);
        let instances: BTreeSet<_> =
            group.into_iter().flat_map(|group| group.attached()).map(|i| i.id.to_string()).collect();
        if instances.is_empty() {
            return "It has no instance that we can see; the next one boots with the originals.".into();
        }
        // With the API down there is no lock to take and nothing to drain through. Among three members ours
        // does not explain an outage, which is a lost route or a second member down.
        let cloud_only = view.snapshot.kube.is_none()
            && view.errors.iter().all(|fault| fault.kind == FaultKind::Transient)
            && self.plan.groups.len() < 3;
        match Doubt::of(&view, name) {
            Some(Doubt::Down(_)) => {}
            Some(Doubt::Unseen(_)) if cloud_only => {}
            Some(doubt @ Doubt::Unseen(_)) => return failed(&doubt.about(name)),
            None | Some(Doubt::OldLayout) => return "Its node serves after all, and stays.".into(),
        }
        let message =
            format!("etcd did not come up in {name}; replacing its node again, with the original manifests");
        self.emit(Event::Warning { message });
        let base = self.policy(&[]);
        let selection = Selection { groups: [name.clone()].into(), instances, ..base.selection.clone() };
        let policy = Policy { selection, cloud_only, before_drain: false, after_replace: false, ..base };
        let summary = self.roll(policy).await;
        match summary.outcome {
            Outcome::Done => format!("Replaced the node of {name} again; it runs the original manifests."),
            _ => failed(summary.error.as_deref().unwrap_or("the run was stopped")),
        }
    }

    /// Checks that the group's node serves etcd from image volumes, and records that. A member that is
    /// down or unseen gets `patience`.
    pub(super) async fn prove(&self, group: &GroupPlan, patience: Duration) -> Result<(), Doubt> {
        let (name, began, mut blind) = (&group.name, Instant::now(), 0);
        loop {
            let view = self.sources.look().await;
            match view
                .map_or_else(|fault| Some(Doubt::Unseen(fault.to_string())), |view| Doubt::of(&view, name))
            {
                None => break,
                Some(Doubt::Unseen(_)) if blind + 1 < TRIES || began.elapsed() < patience => blind += 1,
                Some(Doubt::Down(_)) if began.elapsed() < patience => blind = 0,
                Some(doubt) => return Err(doubt),
            }
            tokio::time::sleep(PAUSE).await;
        }
        self.unproven.set(self.unproven.get().filter(|other| other.name != *name));
        self.proven.borrow_mut().insert(name.clone());
        for change in &group.manifests {
            if let Err(fault) = change.saved.as_proven().store(self.sources).await {
                let message = format!("the next run proves {name} again, since we {fault}");
                self.emit(Event::Warning { message });
            }
        }
        Ok(())
    }
}

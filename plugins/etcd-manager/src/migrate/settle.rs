//! Deals with the group that a roll has left written and unproven: proves it, undoes it, or leaves it begun.
//!
//! Leaving it is always safe, since the next run goes on from there. So that is what happens unless there
//! is evidence for something else.

use std::time::Duration;

use kops_etcd::{manifest::Layout, member};
use kops_model::{FaultKind, GroupName};
use kops_roll::{
    HeldLock, Policy, Selection,
    event::{Event, Outcome, Summary},
    world::Operator,
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    apply::{Migration, OldInstance, Unproven},
    evidence::{DownMember, Finding, Watch},
    limit::Cut,
    lock::{self, NotLocked},
    plan::GroupPlan,
    unfinished,
};

/// The pause between two looks.
pub(super) const PAUSE: Duration = Duration::from_secs(2);
/// How often a look that tells nothing is made.
pub(super) const TRIES: u32 = 3;
/// How long taking back unused manifests waits for the lock. Like the removal of a roll's marks, that also
/// happens after a signal or `--timeout`.
const CLEAN_UP_LOCK: Duration = Duration::from_secs(5);
/// How long it may then look at the cluster, which can be large. The lock sets the limit of each write.
const CLEAN_UP_LOOK: Duration = Duration::from_secs(30);
/// How long a run that must end waits to learn what to say of the new member.
const LAST_LOOK: Duration = Duration::from_secs(3);

const NOTHING_RESTORED: &str = "Nothing was restored. `migrate` shows what is in the store now.";

/// What must be said whenever a run leaves a group so.
pub(super) fn begun_note(group: &GroupPlan) -> String {
    let name = &group.name;
    if group.manifests.is_empty() {
        return format!("etcd has not been proven in {name} with the manifests that kOps wrote.");
    }
    format!(
        "{name} stays begun: it has its new manifests, and etcd has not been proven with them. \
         `migrate --yes` goes on from there, and `migrate --rollback --yes` restores the originals."
    )
}

fn maybe_restored(name: &GroupName) -> String {
    format!("The original manifests of {name} may not be restored; run `migrate --rollback --yes`.")
}

/// Makes `summary` a failure for this reason, unless it already tells why the run ended.
fn fail(summary: &mut Summary, why: String) {
    if summary.outcome == Outcome::Done {
        (summary.outcome, summary.error) = (Outcome::Failed, Some(why));
    } else {
        summary.notes.push(format!("Also, {why}."));
    }
}

/// Records that a signal or `--timeout` has ended the run.
fn cut_short(summary: &mut Summary, cut: Cut) {
    match cut {
        Cut::Stopped => summary.outcome = Outcome::Stopped,
        Cut::TimedOut(_) => fail(summary, cut.to_string()),
    }
}

fn not_locked(summary: &mut Summary, why: NotLocked<Cut>) {
    match why {
        NotLocked::Fault(fault) => fail(summary, fault.to_string()),
        NotLocked::GaveUp(cut) => cut_short(summary, cut),
    }
}

impl<'a> Migration<'a> {
    pub(super) async fn settle(&self, unproven: Unproven<'a>, summary: &mut Summary) {
        let group = unproven.group;
        let may_act = !summary.lock_lost
            && matches!(summary.outcome, Outcome::Done | Outcome::Failed | Outcome::Stopped);
        match unproven.old {
            OldInstance::Serving if may_act && unproven.written_by_this_run => {
                self.take_back(group, &mut summary.notes).await;
            }
            OldInstance::Gone(since) if may_act && summary.outcome != Outcome::Stopped => {
                self.judge(group, since, summary).await;
            }
            OldInstance::Gone(_) => self.look_and_leave(group, summary).await,
            OldInstance::Serving | OldInstance::Drained => summary.notes.push(begun_note(group)),
        }
    }

    /// Restores manifests that no node has loaded, so that a reboot does not try them unwatched.
    async fn take_back(&self, group: &GroupPlan, notes: &mut Vec<String>) {
        if group.manifests.is_empty() {
            return;
        }
        let restore = async |lock: &HeldLock| {
            let mut notes = Vec::new();
            if timeout(CLEAN_UP_LOOK, self.old_instance_still_runs(group)).await == Ok(true) {
                self.restore(group, Some(lock), &mut notes).await;
            }
            notes
        };
        match lock::locked(self.sources, self, &self.policy, sleep(CLEAN_UP_LOCK), restore).await {
            Ok(restored) if !restored.is_empty() => notes.extend(restored),
            _ => notes.push(format!(
                "{} may still have its new manifests, which are not proven. `migrate` shows its stage, \
                 and `migrate --rollback --yes` restores the originals.",
                group.name
            )),
        }
    }

    async fn old_instance_still_runs(&self, plan: &GroupPlan) -> bool {
        let Ok(view) = self.sources.look().await else { return false };
        let mut instances = view.snapshot.group(&plan.name).into_iter().flat_map(|group| &group.instances);
        view.snapshot.cloud_seen
            && instances
                .any(|instance| plan.instance.as_ref() == Some(&instance.id) && member::is_live(instance))
            && view.pods_of(&plan.name).any(|pod| pod.layout != Layout::ImageVolumes)
    }

    /// Proves or undoes a group whose old instance went at `since`.
    async fn judge(&self, group: &GroupPlan, since: Instant, summary: &mut Summary) {
        if let Some(cut) = self.limit.cut() {
            // A roll that met the deadline has said so itself.
            if cut == Cut::Stopped || summary.outcome == Outcome::Done {
                cut_short(summary, cut);
            }
            return self.look_and_leave(group, summary).await;
        }
        let watch = Watch::new(since, self.policy.validation_timeout);
        // A roll that failed before the new node's time was up did so for some other reason.
        let waits = summary.outcome == Outcome::Done || watch.is_overdue(Instant::now());
        match self.limit.run(self.watch(group, watch, waits)).await {
            Ok(Verdict::Serves) => self.record_proof_under_lock(group, summary).await,
            Ok(Verdict::Failed(down)) => self.undo(group, &down, summary).await,
            Ok(Verdict::Open(finding @ Finding::OldLayout)) => {
                fail(summary, finding.about(&group.name));
                summary.notes.push(NOTHING_RESTORED.into());
            }
            Ok(Verdict::Open(finding)) => {
                fail(summary, finding.about(&group.name));
                self.leave_replaced(group, summary);
            }
            Err(cut) => {
                cut_short(summary, cut);
                self.look_and_leave(group, summary).await;
            }
        }
    }

    /// Looks until there is a verdict. Unless it `waits`, one look is all.
    async fn watch(&self, group: &GroupPlan, mut watch: Watch, waits: bool) -> Verdict {
        let (mut blind, mut announced) = (0, false);
        // Instances that keep being replaced by others would never give a verdict.
        let (began, longest) = (Instant::now(), self.policy.validation_timeout.saturating_mul(3));
        loop {
            let (finding, now) = (Finding::look(self.sources, group).await, Instant::now());
            let has_failed = watch.has_failed(&finding, now);
            blind = if matches!(finding, Finding::Unclear(_)) { blind + 1 } else { 0 };
            let gives_up = !waits
                || blind >= TRIES && watch.is_overdue(now)
                || now - began > longest.max(PAUSE * TRIES * 2);
            match finding {
                Finding::Serves => return Verdict::Serves,
                Finding::Down(down) if has_failed => return Verdict::Failed(down),
                Finding::OldLayout => return Verdict::Open(finding),
                _ if gives_up => return Verdict::Open(finding),
                _ if announced => {}
                _ => {
                    self.warn(format!(
                        "{}; watching it before anything is undone",
                        finding.about(&group.name)
                    ));
                    announced = true;
                }
            }
            sleep(PAUSE).await;
        }
    }

    /// Leaves the group begun, and says how its member stands.
    async fn look_and_leave(&self, group: &GroupPlan, summary: &mut Summary) {
        let finding = timeout(LAST_LOOK, Finding::look(self.sources, group)).await;
        let finding =
            finding.unwrap_or_else(|_| Finding::Unclear("the cluster did not answer in time".into()));
        summary.notes.push(format!("At the last look, {}.", finding.about(&group.name)));
        match finding {
            Finding::Serves => summary.notes.push(begun_note(group)),
            Finding::OldLayout => summary.notes.push(NOTHING_RESTORED.into()),
            Finding::Down(_) | Finding::Unclear(_) => self.leave_replaced(group, summary),
        }
    }

    fn leave_replaced(&self, group: &GroupPlan, summary: &mut Summary) {
        summary.notes.push(begun_note(group));
        summary.notes.push(format!(
            "Its old node is gone, and etcd may be short of that member until the new one serves. \
             If it never does, roll back and then run {}",
            self.replace_command(&group.name)
        ));
    }

    fn replace_command(&self, name: &GroupName) -> String {
        unfinished::replace_command(&self.sources.specs.cluster.name, name)
    }

    async fn record_proof_under_lock(&self, group: &GroupPlan, summary: &mut Summary) {
        let record = async |lock: &HeldLock| self.limit.run(self.record_proof(group, Some(lock))).await;
        match lock::locked(self.sources, self, &self.policy, self.limit.reached(), record).await {
            Ok(Ok(())) => return summary.notes.push(format!("{}.", Finding::Serves.about(&group.name))),
            Ok(Err(cut)) => cut_short(summary, cut),
            Err(why) => not_locked(summary, why),
        }
        let serves = Finding::Serves.about(&group.name);
        summary.notes.push(format!("{serves}. It stays begun until a run has recorded that."));
    }

    /// Records that the group serves. Within a hook there is no `lock`, since the roll holds it.
    pub(super) async fn record_proof(&self, group: &GroupPlan, lock: Option<&HeldLock<'_>>) {
        for change in &group.manifests {
            self.changed.set(true);
            if let Err(fault) = lock::write(lock, change.saved.as_proven().store(self.sources)).await {
                self.warn(format!("the next run proves {} again, since we {fault}", group.name));
            }
        }
        if self.unproven.get().is_some_and(|unproven| unproven.group.name == group.name) {
            self.unproven.set(None);
        }
        self.proven.borrow_mut().insert(group.name.clone());
    }

    /// Restores the originals of a member that has failed, and replaces its node again.
    async fn undo(&self, group: &GroupPlan, down: &DownMember, summary: &mut Summary) {
        let name = &group.name;
        fail(summary, Finding::Down(down.clone()).about(name));
        if group.manifests.is_empty() {
            let note = format!("kOps wrote the manifests of {name}, so there are no originals to restore.");
            return summary.notes.push(note);
        }
        // The wait for the lock may have been long, so the evidence is checked once more.
        let restore = async |lock: Option<&HeldLock<'_>>| {
            let mut notes = Vec::new();
            let restored = match self.limit.run(Finding::look(self.sources, group)).await {
                Ok(Finding::Down(now))
                    if now.instance == down.instance && now.api_is_down == down.api_is_down =>
                {
                    self.limit.run(self.restore(group, lock, &mut notes)).await
                }
                Ok(finding) => {
                    notes.extend([format!("At the last look, {}.", finding.about(name)), begun_note(group)]);
                    Ok(false)
                }
                Err(cut) => Err(cut),
            };
            (restored, notes)
        };
        // The lock is kept in the API. While the cloud confirms that to be down, no other run has it either.
        let attempt = if down.api_is_down {
            Ok(restore(None).await)
        } else {
            let under_lock = async |lock: &HeldLock| restore(Some(lock)).await;
            lock::locked(self.sources, self, &self.policy, self.limit.reached(), under_lock).await
        };
        let (restored, notes) = match attempt {
            Ok(attempt) => attempt,
            Err(why) => {
                not_locked(summary, why);
                return self.leave_replaced(group, summary);
            }
        };
        if restored == Ok(true) {
            self.undone.set(true);
            // What the first roll left is about to change, so it must not close the run.
            summary.notes.drain(..).for_each(|note| self.warn(note));
            summary.notes.extend(notes);
            return self.replace_again(name, down, &mut summary.notes).await;
        }
        summary.notes.extend(notes);
        if let Err(cut) = restored {
            cut_short(summary, cut);
            summary.notes.push(maybe_restored(name));
        }
        summary.notes.push(self.not_replaced(name, "its originals are not in place"));
    }

    /// Tries every manifest, and says whether all are the originals now.
    async fn restore(&self, group: &GroupPlan, lock: Option<&HeldLock<'_>>, notes: &mut Vec<String>) -> bool {
        let (name, mut restored) = (&group.name, true);
        self.changed.set(true);
        for change in &group.manifests {
            let Err(fault) = lock::write(lock, change.saved.restore(self.sources)).await else { continue };
            restored = false;
            notes.push(match fault.kind {
                FaultKind::Conflict => format!("Left {} as someone else wrote it.", change.url),
                _ => format!("{name} is not restored, since we {fault}. Run `migrate --rollback --yes`."),
            });
        }
        if restored {
            notes.push(format!("Restored the original manifests of {name}."));
        }
        restored
    }

    fn not_replaced(&self, name: &GroupName, why: &str) -> String {
        format!(
            "Its node was not replaced again: {why}. If it does not serve, run {}",
            self.replace_command(name)
        )
    }

    /// Replaces the one instance that was seen to fail, and says how that went.
    async fn replace_again(&self, name: &GroupName, down: &DownMember, notes: &mut Vec<String>) {
        self.warn(format!(
            "etcd did not come up in {name}; replacing its node again, with the original manifests"
        ));
        let base = self.policy_for(&[]);
        let (groups, instances) = ([name.clone()].into(), [down.instance.to_string()].into());
        let selection = Selection { groups, instances, ..base.selection.clone() };
        let cloud_only = down.api_is_down;
        let policy = Policy { selection, cloud_only, before_drain: false, after_replace: false, ..base };
        let summary = self.roll(policy).await;
        let why = summary.error.as_deref().unwrap_or("the run was stopped");
        let note = match summary.outcome {
            _ if !self.gone.borrow().contains(&down.instance) => self.not_replaced(name, why),
            Outcome::Done if cloud_only => format!(
                "Replaced the node of {name} again; it runs the original manifests once it has booted. \
                 The API is down until then."
            ),
            Outcome::Done => format!("Replaced the node of {name} again; it runs the original manifests."),
            _ => format!(
                "Terminated the node of {name} again. Its replacement boots with the original manifests, \
                 and has not been seen to serve: {why}"
            ),
        };
        notes.extend(summary.notes);
        notes.push(note);
    }

    fn warn(&self, message: String) {
        self.emit(Event::Warning { message });
    }
}

enum Verdict {
    Serves,
    Failed(DownMember),
    /// Neither is shown. This is the last finding.
    Open(Finding),
}

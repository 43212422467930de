//! Runs the user's hooks and the prompt, and keeps track of the `--after-replace` hooks that are owed.

use std::time::Duration;

use futures::future::LocalBoxFuture;
use kops_model::{GroupName, snapshot::Snapshot};
use tokio::time::{Instant, sleep};

use super::{EarlyExit, Run, execute::ActionError};
use crate::{
    clients::{Cluster, Leases},
    event::{Event, Subject},
    frontend::{Answer, Frontend, Hook},
    report::{DetailedEvent, Replacement},
    state::{AfterReplaceHooks, Checked, Soak},
};

/// How often the lock is looked at while a hook or a refill runs.
const LOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) async fn before_drain(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
    ) -> Result<(), ActionError> {
        self.check_lock()?;
        let replacement = self.name_replacement(snapshot, subject);
        self.run_hook(Hook::BeforeDrain, &replacement).await?;
        self.state.instance_mut(&subject.instance).before_drain_hook_ran = true;
        Ok(())
    }

    pub(super) async fn report_replaced(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
    ) -> Result<(), ActionError> {
        let policy = &self.plan.policy;
        if policy.after_replace {
            self.check_lock()?;
        }
        let replacement = self.name_replacement(snapshot, subject);
        // The run that terminated an overdue instance has reported it, so only its hook is left.
        let is_overdue = self.state.after_replace.overdue.contains(subject);
        if is_overdue {
            self.state.after_replace.overdue.retain(|other| other != subject);
            self.state.skip_cluster_checks = false;
        } else {
            self.state.group_mut(&subject.group).awaiting_replacement.retain(|other| other != subject);
            self.state.record_landing(&subject.instance, Instant::now());
            self.estimate.replaced(&subject.group, self.began.elapsed());
            self.remember(&replacement);
            self.frontend.emit_detailed(DetailedEvent::Replaced(replacement.clone()));
        }
        if policy.after_replace {
            self.run_hook(Hook::AfterReplace, &replacement).await?;
            self.state.after_replace.owed.retain(|owed| owed.instance != subject.instance);
        }
        if !is_overdue && !self.state.soak_has_passed(&subject.group) {
            self.prompt().await?;
        }
        Ok(())
    }

    /// Runs `--check` for a group.
    pub(super) async fn check(&mut self, group: &GroupName, after_drain: bool) -> Result<(), ActionError> {
        self.check_lock()?;
        let frontend = self.frontend;
        let result = self.while_locked(false, Box::pin(frontend.run_check(group))).await?;
        if let Err(why) = result {
            // They are the way back, so no abort may terminate them.
            for planned in self.plan.group(group).into_iter().flat_map(|group| group.selected()) {
                let instance = self.state.instance_mut(&planned.id);
                instance.was_kept |= instance.surge.has_started() && !self.plan.record.rejects(&planned.id);
            }
            return Err(EarlyExit::Failed(format!("the check failed for {group}: {why}")).into());
        }
        let state = self.state.group_mut(group);
        state.checked =
            state.checked.max(if after_drain { Checked::AfterDrain } else { Checked::BeforeAnyDrain });
        state.soak.iter_mut().for_each(Soak::record_check);
        frontend.emit_detailed(DetailedEvent::Checked { group: group.clone() });
        Ok(())
    }

    /// With `--interactive`, asks whether to go on, unless no instance is left to begin.
    pub(super) async fn prompt(&mut self) -> Result<(), EarlyExit> {
        let done = self.state.instances().filter(|(_, it)| it.phase.is_gone() || it.phase.is_kept()).count();
        let has_more = done < self.plan.to_replace() && self.state.ending.is_none();
        if !self.plan.policy.interactive || self.state.stop_asking || !has_more {
            return Ok(());
        }
        self.timers.pause();
        match self.interruptible(self.frontend.ask()).await? {
            Answer::Yes => {}
            Answer::Always => self.state.stop_asking = true,
            Answer::No => return Err(EarlyExit::Stopped),
        }
        Ok(())
    }

    async fn run_hook(&mut self, hook: Hook, replacement: &Replacement) -> Result<(), EarlyExit> {
        let (frontend, subject) = (self.frontend, &replacement.old);
        let name = frontend.hook_name(hook);
        frontend.emit(Event::Hook { hook: name, subject: subject.clone() });
        self.publish_progress(&[&format!("the {name} hook of {subject}")]);
        let run = Box::pin(frontend.run_hook_for(hook, replacement));
        let result = self.while_locked(frontend.hook_needs_lock(hook), run).await?;
        result.map_err(|why| EarlyExit::Failed(format!("the {name} hook failed for {subject}: {why}")))
    }

    /// A hook may change the cluster, so it is killed if the lock is lost.
    async fn while_locked(
        &mut self,
        needs_lock: bool,
        hook: LocalBoxFuture<'_, Result<(), String>>,
    ) -> Result<Result<(), String>, EarlyExit> {
        self.timers.pause();
        let run = async {
            tokio::select! {
                result = hook => result,
                () = self.until_lock_is_lost(needs_lock) => Err("the lock could not be kept".into()),
            }
        };
        self.interruptible(run).await
    }

    /// Resolves once another run has taken the lock. With `or_in_doubt`, already once we fail to renew it.
    pub(super) async fn until_lock_is_lost(&self, or_in_doubt: bool) {
        let is_lost = || if or_in_doubt { self.check_lock().is_err() } else { self.lock_lost_to().is_some() };
        while !is_lost() {
            sleep(LOCK_CHECK_INTERVAL).await;
        }
    }

    pub(super) fn after_replace_is_owed(&self) -> bool {
        self.plan.policy.after_replace && self.frontend.after_replace_is_owed()
    }

    pub(super) fn take_over_owed_hooks(&mut self) {
        let owed = self.plan.record.owed_hooks.clone();
        let is_gone = |owed: &&Subject| !self.plan.initial_instances.contains(&owed.instance);
        let overdue: Vec<_> = owed.iter().filter(is_gone).cloned().collect();
        if self.after_replace_is_owed() {
            self.state.after_replace = AfterReplaceHooks { owed, overdue };
        } else if let Some(first) = overdue.first() {
            self.warn(format!("the after-replace hook for {first} never passed, and this run has none"));
        }
    }

    /// A hook is owed from the start of its instance's drain. If it were owed only from the termination,
    /// a crash could fall between that and the saving of the record.
    pub(super) fn owe_hooks_for_drains(&mut self, snapshot: &Snapshot) {
        if !self.after_replace_is_owed() {
            return;
        }
        for (group, instance) in self.plan.instances_to_replace(snapshot) {
            let is_owed = self.state.after_replace.owed.iter().any(|owed| owed.instance == instance.id);
            if self.state.drain(&instance.id).is_some() && !is_owed {
                self.state.after_replace.owed.push(Subject::new(group, instance));
            }
        }
    }

    /// No hook is owed for an instance that outlives the run.
    pub(super) fn forget_hooks_of_survivors(&mut self) {
        let plan = self.plan;
        let mut owed = std::mem::take(&mut self.state.after_replace.owed);
        owed.retain(|owed| {
            let phase = self.state.phase(&owed.instance);
            let went_before_this_run =
                plan.record.owed_hooks.contains(owed) && !plan.initial_instances.contains(&owed.instance);
            phase.termination_was_requested() || phase.is_gone() || went_before_this_run
        });
        self.state.after_replace.owed = owed;
    }
}

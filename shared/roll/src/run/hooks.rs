//! Runs the user's hooks and the prompt, and keeps track of the `--after-replace` hooks that are owed.

use std::time::Duration;

use kops_model::snapshot::Snapshot;
use tokio::time::sleep;

use super::{EarlyExit, Run, execute::ActionError};
use crate::{
    clients::{Cluster, Leases},
    event::{Event, Subject},
    frontend::{Answer, Frontend, Hook},
    state::AfterReplaceHooks,
};

/// How often the lock is looked at while a hook or a refill runs.
const LOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) async fn before_drain(&mut self, subject: &Subject) -> Result<(), ActionError> {
        self.check_lock()?;
        self.run_hook(Hook::BeforeDrain, subject).await?;
        self.state.instance_mut(&subject.instance).before_drain_hook_ran = true;
        Ok(())
    }

    pub(super) async fn report_replaced(&mut self, subject: &Subject) -> Result<(), ActionError> {
        let policy = &self.plan.policy;
        if policy.after_replace {
            self.check_lock()?;
        }
        // The run that terminated an overdue instance has reported it, so only its hook is left.
        let is_overdue = self.state.after_replace.overdue.contains(subject);
        if is_overdue {
            self.state.after_replace.overdue.retain(|other| other != subject);
            self.state.skip_cluster_checks = false;
        } else {
            self.state.group_mut(&subject.group).awaiting_replacement.retain(|other| other != subject);
            self.frontend.emit(Event::Replaced(subject.clone()));
        }
        if policy.after_replace {
            self.run_hook(Hook::AfterReplace, subject).await?;
            self.state.after_replace.owed.retain(|owed| owed.instance != subject.instance);
        }
        let gone = self.state.instances().filter(|(_, instance)| instance.phase.is_gone()).count();
        if policy.interactive && !self.state.stop_asking && !is_overdue && gone < self.plan.to_replace() {
            self.prompt().await?;
        }
        Ok(())
    }

    async fn prompt(&mut self) -> Result<(), EarlyExit> {
        self.timers.pause();
        match self.interruptible(self.frontend.ask()).await? {
            Answer::Yes => {}
            Answer::Always => self.state.stop_asking = true,
            Answer::No => return Err(EarlyExit::Stopped),
        }
        Ok(())
    }

    /// A hook may change the cluster, so it is killed if the lock is lost.
    async fn run_hook(&mut self, hook: Hook, subject: &Subject) -> Result<(), EarlyExit> {
        let name = self.frontend.hook_name(hook);
        self.frontend.emit(Event::Hook { hook: name, subject: subject.clone() });
        self.timers.pause();
        let run = async {
            tokio::select! {
                result = self.frontend.run_hook(hook, subject) => result,
                () = self.until_lock_is_lost(self.frontend.hook_needs_lock(hook)) => {
                    Err("the lock could not be kept".into())
                }
            }
        };
        let result = self.interruptible(run).await?;
        result.map_err(|why| EarlyExit::Failed(format!("the {name} hook failed for {subject}: {why}")))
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

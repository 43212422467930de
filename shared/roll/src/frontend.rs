//! The command that runs a roll: it shows events, runs hooks, prompts and passes on signals.

#![allow(async_fn_in_trait, reason = "a roll runs on one task, so its futures need not be Send")]

use jiff::Timestamp;
use kops_model::GroupName;

use crate::{
    event::{Event, Subject},
    report::{DetailedEvent, Replacement},
};

/// What a roll needs from the command that runs it.
pub trait Frontend {
    /// The time of day.
    fn wall_clock(&self) -> Timestamp;
    /// Shows an event.
    fn emit(&self, event: Event);
    /// Shows a detailed event. By default it shows as much of it as an [`Event`] can tell.
    fn emit_detailed(&self, event: DetailedEvent) {
        if let Some(event) = event.to_event() {
            self.emit(event);
        }
    }
    /// Resolves once the user has asked for a stop, and at once on every later call.
    async fn stopped(&self);
    /// Runs a hook until it ends or times out. Dropping the future kills it.
    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String>;
    /// Like [`Frontend::run_hook`], for a hook that also wants to know the new instance.
    async fn run_hook_for(&self, hook: Hook, replacement: &Replacement) -> Result<(), String> {
        self.run_hook(hook, &replacement.old).await
    }
    /// Runs the check of a group, like a hook. It is called only if the plan's steering has a check.
    async fn run_check(&self, _group: &GroupName) -> Result<(), String> {
        Err("this program has no check to run".into())
    }
    /// What events and errors call a hook.
    fn hook_name(&self, hook: Hook) -> &'static str {
        hook.name()
    }
    /// Whether a hook makes writes that must not outlast the lock. Such a hook is killed as soon as the
    /// lock is not being renewed. Any other is killed only once another run has taken the lock.
    fn hook_needs_lock(&self, _hook: Hook) -> bool {
        false
    }
    /// Whether the next run must make up for a [`Hook::AfterReplace`] that has not passed. By default
    /// that is so unless the frontend has renamed the hook, which shows that it is not the user's.
    fn after_replace_is_owed(&self) -> bool {
        self.hook_name(Hook::AfterReplace) == Hook::AfterReplace.name()
    }
    /// Asks the user whether to go on.
    async fn ask(&self) -> Answer;
}

/// A point at which the user's own command runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// Before a node is cordoned.
    BeforeDrain,
    /// Once an instance is terminated and its replacement is ready.
    AfterReplace,
}

impl Hook {
    /// The name of its flag.
    pub fn name(self) -> &'static str {
        match self {
            Self::BeforeDrain => "before-drain",
            Self::AfterReplace => "after-replace",
        }
    }
}

/// An answer at the prompt of an interactive roll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// Go on to the next instance.
    Yes,
    /// Stop.
    No,
    /// Go on, and ask no more.
    Always,
}

//! What a plan asks a provider before a roll, and what the provider answers.

use std::fmt::Display;

use kops_model::{
    Skipped,
    snapshot::{Group, Instance},
};

/// What a roll is going to do in one group.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GroupWork<'a> {
    /// The group, from the reading that the plan was made on.
    pub group: &'a Group,
    /// The instances that it will replace.
    pub selected: Vec<&'a Instance>,
    /// Whether its limits let it remove an instance without a surge.
    pub may_skip_surge: bool,
}

impl<'a> GroupWork<'a> {
    /// The replacement of the `selected` instances of `group`.
    pub fn new(group: &'a Group, selected: Vec<&'a Instance>, may_skip_surge: bool) -> Self {
        Self { group, selected, may_skip_surge }
    }
}

/// How many calls a plan is worth.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// It is only shown. On a large cluster, checks that cost a call for each group or instance are skipped.
    Preview,
    /// It will be carried out, so every check is made.
    Complete,
}

/// The result of a provider's checks. A check that could not be made is skipped, and fails nothing.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Findings {
    /// Each becomes a blocker.
    pub obstacles: Vec<Obstacle>,
    /// Each becomes a line in the plan.
    pub skipped: Vec<Skipped>,
}

/// Something in the cloud that would stop a roll.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacle {
    /// Decides which `--ignore-blocker` overrides it.
    pub kind: ObstacleKind,
    /// The group or instance that it is about.
    pub name: String,
    /// What is wrong, and the remedy.
    pub message: String,
}

impl Obstacle {
    /// An obstacle for the group or instance `name`.
    pub fn new(kind: ObstacleKind, name: impl Display, message: String) -> Self {
        Self { kind, name: name.to_string(), message }
    }
}

/// A kind of [`Obstacle`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ObstacleKind {
    /// The cloud is replacing the group's instances by itself.
    CompetingUpdate,
    /// The group would not get its replacements.
    NoReplacement,
    /// The instance may not be terminated.
    TerminationProtection,
    /// Nothing is known to create the replacements.
    NoRefill,
}

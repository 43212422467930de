//! Says what an upgrade of kOps or Kubernetes will break, before it does. Start at [`Check`].
//!
//! # How a rule is evaluated
//!
//! 1. The Cluster and InstanceGroup specs come from files (`files`, `input`) or from the state store (`read`).
//!    Without `-f`, `read` also fills a `LiveData` from the store, the cloud and the API server.
//! 2. The specs, the live data and the versions before and after make up an `Upgrade`.
//! 3. A `Rule` is an entry in one of the tables in `rules/`. It is passed over if its `when`
//!    does not cover these versions, and listed as skipped if live data that it `needs` was not read.
//!    Otherwise, if its `only_if` holds, its `check` returns a `Hit` for each place that is
//!    affected. Each hit, with the rule's message and remedy, becomes a `Finding`.
//! 4. `evaluate` runs the rules on the whole upgrade, then on each step of the upgrade `path`, and merges
//!    the findings into a [`Report`]. `render` turns that into text or Markdown.
//!
//! # How to add a rule
//!
//! 1. Add a `Rule` to the `RULES` table of the file in `rules/` that fits its topic.
//! 2. In that file's tests, add a case in which it fires and a near miss. The tests fail without them.
//! 3. If it needs live data that is not read yet, add a `Need` and read it in `read`.
//! 4. Regenerate `docs/upgrade-rules.md` with `UPDATE_DOCS=1 cargo test --workspace --lib`.
//!
//! A new kOps release also needs its row in `support`.
//!
//! Throughout, a bare number is a minor version: `37` stands for kOps or Kubernetes 1.37.

mod check;
mod context;
mod evaluate;
mod field;
mod files;
mod hit;
mod input;
mod live;
mod path;
mod read;
#[cfg(test)]
mod reference;
mod render;
mod report;
mod rule;
mod rule_id;
mod rules;
mod support;

pub use self::{
    check::{Check, Purpose},
    report::{Report, Severity, Versions},
    rule_id::RuleIdParser,
    support::{FIRST_KOPS_WITH_PRUNE, FIRST_KOPS_WITH_RECONCILE},
};

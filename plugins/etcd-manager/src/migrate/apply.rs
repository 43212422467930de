//! `migrate --yes`: one roll of the control plane, whose hooks write the manifests.
//!
//! The roll holds the lock and waits for every other member. Just before it drains a node, that group's
//! manifests are saved and written; once the replacement serves, they are marked as proven. So at most
//! one group is ever written and unproven, and that is the one to undo.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
};

use jiff::Timestamp;
use kops_cli::{
    Error, Exit, Stop,
    output::{self, Format},
    progress::{self, Progress},
    terminal,
};
use kops_etcd::needs::{Check, Status};
use kops_model::{Fault, FaultKind, GroupName};
use kops_roll::{
    Policy, Selection, SurveyError,
    event::{Event, Outcome, Subject, Summary},
    world::{Answer, Hook, Operator},
};

use super::{
    Flags,
    plan::{self, GroupPlan, Plan, Stage},
    preview,
    settle::{PAUSE, TRIES, unproven_note},
};
use crate::sources::Sources;

pub(super) struct Migration<'a> {
    pub(super) flags: &'a Flags,
    pub(super) sources: &'a Sources,
    pub(super) plan: &'a Plan,
    pub(super) stop: Stop,
    progress: RefCell<Option<Progress>>,
    /// The group whose manifests may have been written, and are not proven.
    pub(super) unproven: Cell<Option<&'a GroupPlan>>,
    /// Whether that group's old instance is gone.
    pub(super) replaced: Cell<bool>,
    pub(super) proven: RefCell<BTreeSet<GroupName>>,
}

fn explain(check: &Check) -> String {
    format!(
        "{} of {}: {}; {}",
        check.need,
        check.of,
        check.found,
        check.remedy.as_deref().unwrap_or_default()
    )
}

pub(super) async fn run(flags: &Flags, sources: &Sources, plan: &Plan, stop: Stop) -> Result<Exit, Error> {
    match flags.output {
        Format::Table => output::print(&preview::render(plan, true))?,
        format => output::stream(format, &progress::Planned { plan }),
    }
    let (progress, unproven, replaced, proven) = Default::default();
    let summary =
        Migration { flags, sources, plan, stop, progress, unproven, replaced, proven }.migrate().await;
    output::stream(flags.output, &Event::Finished(summary.clone()));
    if plan.has_work() {
        progress::closing(&summary, "Migration completed").iter().for_each(|line| terminal::say(line));
    }
    progress::exit(summary)
}

impl<'a> Migration<'a> {
    async fn migrate(&self) -> Summary {
        let at = |stage| self.plan.groups.iter().filter(move |group| group.stage == stage);
        let mut total = Summary::untouched(Outcome::Done, None, 0);
        // What an earlier run began is finished by itself first, so that no second group is written beside it.
        // Once its old instance is gone no check can hold that back, since the new one may need undoing.
        for group in at(Stage::Begun).filter(|group| group.instance.is_none() || self.plan.ready) {
            if total.outcome == Outcome::Done {
                self.unproven.set(Some(group));
                self.replaced.set(group.instance.is_none());
                total = self.advance(&[group], total).await;
            }
        }
        let is_open = |group: &&GroupPlan| !self.proven.borrow().contains(&group.name);
        let rest: Vec<_> = at(Stage::ToMigrate).collect();
        match self.plan.failed_checks().next() {
            _ if total.outcome != Outcome::Done => {}
            Some(check) => {
                let lead = if self.plan.has_work() { "refusing to migrate" } else { "a need is not met" };
                (total.outcome, total.error) =
                    (Outcome::Refused, Some(format!("{lead}: {}", explain(check))));
                total.notes.extend(at(Stage::Begun).filter(is_open).map(|group| unproven_note(&group.name)));
            }
            None if rest.is_empty() => {}
            None => total = self.advance(&rest, total).await,
        }
        let open: Vec<_> = at(Stage::Begun).chain(rest).filter(is_open).collect();
        if let (Outcome::Done, Some(group)) = (total.outcome, open.first()) {
            let why = format!("{} is not migrated, since something else replaced its instance", group.name);
            (total.outcome, total.error) = (Outcome::Failed, Some(why));
        }
        // These two promise that nothing was changed.
        if total.replaced > 0 && matches!(total.outcome, Outcome::Refused | Outcome::Error) {
            total.outcome = Outcome::Failed;
        }
        Summary { remaining: open.len(), ..total }
    }

    /// Rolls these groups, and adds the result to what went `before`.
    async fn advance(&self, groups: &[&GroupPlan], before: Summary) -> Summary {
        let mut summary = self.roll(self.policy(groups)).await;
        if let Some(group) = self.unproven.get() {
            self.settle(group, &mut summary).await;
        }
        Summary {
            replaced: before.replaced + summary.replaced,
            seconds: before.seconds + summary.seconds,
            ..summary
        }
    }

    pub(super) fn policy(&self, groups: &[&GroupPlan]) -> Policy {
        let selection = Selection {
            groups: groups.iter().map(|group| group.name.clone()).collect(),
            instances: groups.iter().filter_map(|group| Some(group.instance.as_ref()?.to_string())).collect(),
            exact: true,
            ..Selection::default()
        };
        let mut policy =
            Policy { selection, before_drain: true, after_replace: true, ..self.flags.waits.policy() };
        policy.overrides.drain_and_terminate = Some(true);
        policy
    }

    async fn survey(&self, policy: Policy) -> Result<(kops_cluster::Live, kops_roll::Plan), SurveyError> {
        let live = self.sources.connection.open(policy.cloud_only).await?;
        let plan = kops_roll::survey(&live, live.specs.clone(), policy, true, Timestamp::now()).await?;
        Ok((live, plan))
    }

    pub(super) async fn roll(&self, policy: Policy) -> Summary {
        match self.survey(policy).await {
            Ok((live, plan)) => {
                self.progress.replace(Some(Progress::new(&plan)));
                kops_roll::run(&live, self, &plan).await
            }
            Err(error) => Summary::untouched(Outcome::Error, Some(error.to_string()), 0),
        }
    }

    /// The plan may be an hour old by a group's turn, and `kops update cluster` takes no lock.
    async fn check_again(&self, name: &GroupName) -> Result<(), String> {
        let mut tries = 1;
        let now = loop {
            match plan::make(self.sources, self.flags.allow_downtime).await {
                Err(fault) if fault.kind == FaultKind::Transient && tries < TRIES => tries += 1,
                result => break result.map_err(|fault| fault.to_string())?,
            }
            tokio::time::sleep(PAUSE).await;
        };
        let is_ours = |group: &&GroupPlan| group.name == *name || self.proven.borrow().contains(&group.name);
        if let Some(other) = now.groups.iter().find(|group| group.stage == Stage::Begun && !is_ours(group)) {
            return Err(format!("{} is written and not proven", other.name));
        }
        let own = now.groups.iter().filter(|group| group.name == *name).flat_map(|group| &group.checks);
        let failed = now.checks.iter().chain(own).find(|check| check.status != Status::Met);
        failed.map_or(Ok(()), |check| Err(explain(check)))
    }

    async fn write(&self, group: &'a GroupPlan) -> Result<(), Fault> {
        for change in &group.manifests {
            // Only what is there now may be saved as the original.
            let now = self.sources.store.read_url(&change.url).await?.unwrap_or_default();
            if ![&change.saved.original, &change.saved.migrated].iter().any(|text| text.as_bytes() == now) {
                let step = format!("write {}", change.url);
                return Err(Fault::new(FaultKind::Conflict, step, "it has changed since the plan was made"));
            }
            change.saved.store(self.sources).await?;
        }
        self.unproven.set(Some(group));
        self.replaced.set(false);
        for change in &group.manifests {
            change.saved.apply(self.sources).await?;
        }
        Ok(())
    }
}

impl Operator for Migration<'_> {
    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn emit(&self, event: Event) {
        let of_unproven =
            |subject: &Subject| self.unproven.get().is_some_and(|group| group.name == subject.group);
        if matches!(&event, Event::Terminated(subject) | Event::Vanished(subject) if of_unproven(subject)) {
            self.replaced.set(true);
        }
        // A migration may take several rolls, and has one `finished` of its own.
        if !matches!(event, Event::Finished(_)) {
            output::stream(self.flags.output, &event);
        }
        self.progress.borrow_mut().iter_mut().for_each(|progress| progress.show(&event));
    }

    async fn stopped(&self) {
        progress::stopping(&self.stop).await;
    }

    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String> {
        let Some(group) = self.plan.groups.iter().find(|group| group.name == subject.group) else {
            return Ok(());
        };
        match (hook, self.unproven.get()) {
            (Hook::BeforeDrain, Some(other)) if other.name != group.name => {
                Err(format!("{} is written and not proven", other.name))
            }
            (Hook::BeforeDrain, _) => {
                self.check_again(&group.name).await?;
                self.write(group).await.map_err(|fault| fault.to_string())
            }
            (Hook::AfterReplace, _) => {
                // The roll has just seen it serve, so one failed probe must not condemn it.
                let patience = self.flags.waits.policy().validation_timeout;
                self.prove(group, patience).await.map_err(|doubt| doubt.about(&group.name))
            }
        }
    }

    fn hook_name(&self, hook: Hook) -> &'static str {
        match hook {
            Hook::BeforeDrain => "write-manifests",
            Hook::AfterReplace => "prove-etcd",
        }
    }

    async fn ask(&self) -> Answer {
        Answer::Yes
    }
}

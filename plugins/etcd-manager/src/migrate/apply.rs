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
    Error, Exit,
    output::{self, Format},
    progress::{self, Progress},
    terminal,
};
use kops_etcd::needs::{Check, Status};
use kops_model::{Fault, FaultKind, GroupName, InstanceId, duration::show};
use kops_roll::{
    Policy, Selection, SurveyError,
    event::{Event, Outcome, Subject, Summary},
    world::{Answer, Hook, Operator},
};
use tokio::time::{Instant, sleep};

use super::{
    Flags,
    evidence::Finding,
    limit::{Cut, Limit},
    plan::{self, GroupPlan, Plan, Stage},
    preview,
    settle::{PAUSE, TRIES, begun_note},
};
use crate::sources::Sources;

pub(super) struct Migration<'a> {
    flags: &'a Flags,
    pub(super) sources: &'a Sources,
    plan: &'a Plan,
    pub(super) limit: &'a Limit,
    /// The waits, and the one name under which this run takes the lock.
    pub(super) policy: Policy,
    progress: RefCell<Option<Progress>>,
    pub(super) unproven: Cell<Option<Unproven<'a>>>,
    pub(super) proven: RefCell<BTreeSet<GroupName>>,
    /// The instances that were terminated or went away during this run.
    pub(super) gone: RefCell<BTreeSet<InstanceId>>,
    /// Whether this run may have written to the store or terminated an instance.
    pub(super) changed: Cell<bool>,
    /// Whether this run restored the originals of a member that failed.
    pub(super) undone: Cell<bool>,
}

/// The group whose manifests may have been written, and are not proven.
#[derive(Clone, Copy)]
pub(super) struct Unproven<'a> {
    pub(super) group: &'a GroupPlan,
    pub(super) old: OldInstance,
    pub(super) written_by_this_run: bool,
}

/// What has become of the instance that runs the original manifests.
#[derive(Clone, Copy)]
pub(super) enum OldInstance {
    Serving,
    /// A request to terminate it may have been applied without our hearing of it.
    Drained,
    /// It is gone, as we have known since then.
    Gone(Instant),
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

pub(super) async fn run(flags: &Flags, sources: &Sources, plan: &Plan, limit: &Limit) -> Result<Exit, Error> {
    match flags.output {
        Format::Table => output::print(&preview::render(plan, true))?,
        format => output::stream(format, &progress::Planned { plan }),
    }
    let (progress, unproven, proven, gone, changed, undone) = Default::default();
    let policy = flags.waits.policy();
    let migration =
        Migration { flags, sources, plan, limit, policy, progress, unproven, proven, gone, changed, undone };
    let summary = migration.migrate().await;
    output::stream(flags.output, &Event::Finished(summary.clone()));
    if plan.has_work() {
        let mut lines = progress::closing(&summary, "Migration completed");
        // The last line for a failed roll says that a rerun goes on from here, which is untrue after an undo.
        if migration.undone.get() && summary.outcome == Outcome::Failed {
            lines.pop();
            lines.push(
                "The same command would start that group over, so first find out why its member failed."
                    .into(),
            );
        }
        lines.iter().for_each(|line| terminal::say(line));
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
                let old = match group.instance {
                    Some(_) => OldInstance::Serving,
                    None => OldInstance::Gone(Instant::now()),
                };
                self.unproven.set(Some(Unproven { group, old, written_by_this_run: false }));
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
                total.notes.extend(at(Stage::Begun).filter(is_open).map(begun_note));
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
        if self.changed.get() && matches!(total.outcome, Outcome::Refused | Outcome::Error) {
            total.outcome = Outcome::Failed;
        }
        Summary { remaining: open.len(), seconds: self.limit.began.elapsed().as_secs_f64(), ..total }
    }

    /// Rolls these groups, and adds the result to what went `before`.
    async fn advance(&self, groups: &[&GroupPlan], before: Summary) -> Summary {
        let mut summary = self.roll(self.policy_for(groups)).await;
        if let Some(unproven) = self.unproven.get() {
            self.settle(unproven, &mut summary).await;
        }
        for (cause, seconds) in before.seconds_by_cause {
            *summary.seconds_by_cause.entry(cause).or_default() += seconds;
        }
        Summary {
            replaced: before.replaced + summary.replaced,
            notes: [before.notes, summary.notes].concat(),
            ..summary
        }
    }

    pub(super) fn policy_for(&self, groups: &[&GroupPlan]) -> Policy {
        let selection = Selection {
            groups: groups.iter().map(|group| group.name.clone()).collect(),
            instances: groups.iter().filter_map(|group| Some(group.instance.as_ref()?.to_string())).collect(),
            exact: true,
            ..Selection::default()
        };
        let mut policy = Policy { selection, before_drain: true, after_replace: true, ..self.policy.clone() };
        policy.overrides.drain_and_terminate = Some(true);
        policy
    }

    async fn survey(&self, policy: Policy) -> Result<(kops_cluster::Live, kops_roll::Plan), SurveyError> {
        let live = self.sources.connection.open(policy.cloud_only).await?;
        let mut plan = kops_roll::survey(&live, live.specs.clone(), policy, true, Timestamp::now()).await?;
        plan.ignore_blockers(self.flags.waits.ignored_blockers());
        Ok((live, plan))
    }

    /// Runs one roll, in what is left of `--timeout`.
    pub(super) async fn roll(&self, policy: Policy) -> Summary {
        let (live, mut plan) = match self.limit.run(self.survey(policy)).await {
            Ok(Ok(surveyed)) => surveyed,
            Ok(Err(error)) => return Summary::untouched(Outcome::Error, Some(error.to_string()), 0),
            Err(Cut::Stopped) => return Summary::untouched(Outcome::Stopped, None, 0),
            Err(cut) => return Summary::untouched(Outcome::Failed, Some(cut.to_string()), 0),
        };
        plan.policy.timeout = self.limit.remaining();
        self.progress.replace(Some(Progress::new(&plan)));
        let mut summary = kops_roll::run(&live, self, &plan).await;
        // The roll knows only its share of the time, and the operator only the whole.
        if let (Some(error), Some(share), Some(whole)) =
            (&mut summary.error, plan.policy.timeout, self.limit.timeout)
        {
            *error =
                error.replace(&format!("--timeout {}", show(share)), &format!("--timeout {}", show(whole)));
        }
        summary
    }

    /// The plan may be an hour old by a group's turn, and `kops update cluster` takes no lock.
    async fn check_again(&self, name: &GroupName) -> Result<(), String> {
        let mut tries = 1;
        let now = loop {
            match plan::make(self.sources, self.flags.allow_downtime).await {
                Err(fault) if fault.kind == FaultKind::Transient && tries < TRIES => tries += 1,
                result => break result.map_err(|fault| fault.to_string())?,
            }
            sleep(PAUSE).await;
        };
        let is_ours = |group: &&GroupPlan| group.name == *name || self.proven.borrow().contains(&group.name);
        if let Some(other) = now.groups.iter().find(|group| group.stage == Stage::Begun && !is_ours(group)) {
            return Err(format!("{} is written and not proven", other.name));
        }
        let own = now.groups.iter().find(|group| group.name == *name);
        let own = own.ok_or_else(|| format!("the state store no longer has {name}"))?;
        let failed = now.checks.iter().chain(&own.checks).find(|check| check.status != Status::Met);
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
            self.changed.set(true);
            change.saved.store(self.sources).await?;
        }
        self.unproven.set(Some(Unproven { group, old: OldInstance::Serving, written_by_this_run: true }));
        for change in &group.manifests {
            change.saved.apply(self.sources).await?;
        }
        Ok(())
    }

    /// The roll has just seen the new node serve, so one failed look must not stop the migration.
    async fn prove(&self, group: &GroupPlan) -> Result<(), String> {
        let (began, mut looks) = (Instant::now(), 0);
        loop {
            looks += 1;
            match Finding::look(self.sources, group).await {
                Finding::Serves => break,
                Finding::Down(_) | Finding::Unclear(_)
                    if looks < TRIES || began.elapsed() < self.policy.validation_timeout => {}
                finding => return Err(finding.about(&group.name)),
            }
            sleep(PAUSE).await;
        }
        self.record_proof(group, None).await;
        Ok(())
    }

    fn note_old_instance(&self, subject: &Subject, old: OldInstance) {
        if let Some(unproven) = self.unproven.get()
            && unproven.group.instance.as_ref() == Some(&subject.instance)
        {
            self.unproven.set(Some(Unproven { old, ..unproven }));
        }
    }
}

impl Operator for Migration<'_> {
    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn emit(&self, event: Event) {
        match &event {
            Event::Drained(subject) => self.note_old_instance(subject, OldInstance::Drained),
            Event::Terminated(subject) | Event::Vanished(subject) => {
                self.note_old_instance(subject, OldInstance::Gone(Instant::now()));
                self.gone.borrow_mut().insert(subject.instance.clone());
                self.changed.set(self.changed.get() || matches!(event, Event::Terminated(_)));
            }
            _ => {}
        }
        // A migration may take several rolls, and has one `finished` of its own.
        if !matches!(event, Event::Finished(_)) {
            output::stream(self.flags.output, &event);
        }
        self.progress.borrow_mut().iter_mut().for_each(|progress| progress.show(&event));
    }

    async fn stopped(&self) {
        progress::stopping(&self.limit.stop).await;
    }

    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String> {
        let Some(group) = self.plan.groups.iter().find(|group| group.name == subject.group) else {
            return Ok(());
        };
        match (hook, self.unproven.get().map(|unproven| unproven.group)) {
            (Hook::BeforeDrain, Some(other)) if other.name != group.name => {
                Err(format!("{} is written and not proven", other.name))
            }
            (Hook::BeforeDrain, _) => {
                self.check_again(&group.name).await?;
                self.write(group).await.map_err(|fault| fault.to_string())
            }
            (Hook::AfterReplace, _) => self.prove(group).await,
        }
    }

    fn hook_needs_lock(&self, hook: Hook) -> bool {
        matches!(hook, Hook::BeforeDrain)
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

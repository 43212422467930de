//! The steps of `reconcile --yes`, under one lock.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use kops_cli::{Error, Stop, output, terminal};
use kops_cluster::{Live, Located, validate_once};
use kops_model::{InstanceId, duration::show, snapshot::Snapshot};
use kops_roll::{
    Depth, Frontend, Interrupt, Plan, Series, WaitKind,
    event::{Event, Outcome, Summary},
    report::Report,
    steering::Stage,
    until_interrupted,
};
use kops_upgrade::{FIRST_KOPS_WITH_PRUNE, FIRST_KOPS_WITH_RECONCILE};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::{Ending, NOTHING_CHANGED, Upgrade, kops::Update, machines};
use crate::{closing, console::Console, roll};

const POLL_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Step {
    UpdateControlPlane,
    RollControlPlane,
    AwaitControlPlane,
    Update,
    Roll,
    Prune,
    Validate,
}

impl Step {
    /// The steps with a kOps of this minor. An old one can only update all groups at once.
    fn all(kops: u64) -> Vec<Self> {
        use Step::*;
        let mut steps = match kops {
            FIRST_KOPS_WITH_RECONCILE.. => {
                vec![UpdateControlPlane, RollControlPlane, AwaitControlPlane, Update, Roll]
            }
            _ => vec![Update, RollControlPlane, AwaitControlPlane, Roll],
        };
        steps.extend((kops >= FIRST_KOPS_WITH_PRUNE).then_some(Prune));
        steps.push(Validate);
        steps
    }

    fn describe(self) -> &'static str {
        match self {
            Self::UpdateControlPlane => "kOps updates the control plane",
            Self::RollControlPlane => "roll the control plane",
            Self::AwaitControlPlane => "wait until the old control plane is gone",
            Self::Update => "kOps updates all groups",
            Self::Roll => "roll the rest",
            Self::Prune => "kOps prunes what is no longer used",
            Self::Validate => "validate",
        }
    }
}

/// Why the steps end before the last is done.
enum EarlyEnd {
    /// `--limit` or `--until` is reached.
    Limit,
    /// With the error, if there is one.
    Other(Outcome, Option<String>),
}

fn failed(why: String) -> EarlyEnd {
    EarlyEnd::Other(Outcome::Failed, Some(why))
}

struct Steps<'a> {
    upgrade: &'a Upgrade<'a>,
    series: &'a Series<'a, Live, Console<'a>>,
    console: &'a Console<'a>,
    stop: &'a Stop,
    began: Instant,
    rolls: Vec<(Plan, Report)>,
    /// Whether kOps has been started with `--yes`.
    has_changed: bool,
    /// How many outdated instances the flags or `drainAndTerminate` have kept from being replaced.
    left_out: usize,
}

/// `foreseen` is the plan of both rolls. Fails only if nothing was changed.
pub(super) async fn run(
    upgrade: &Upgrade<'_>,
    foreseen: &Plan,
    stop: &Stop,
    began: Instant,
) -> Result<Ending, Error> {
    let job = &upgrade.job;
    let open =
        async { Ok(roll::connect(upgrade.located.clone()).open_for_roll(job.policy.cloud_only).await?) };
    let live = stop.or(open).await?;
    let console = Console::new(job.output, &job.hooks, foreseen, stop.clone());
    let series = match Series::begin(live.clients(), &console, foreseen, began).await {
        Ok(series) => series,
        Err(summary) => return Ok(summary.into()),
    };
    let mut steps = Steps {
        upgrade,
        series: &series,
        console: &console,
        stop,
        began,
        rolls: Vec::new(),
        has_changed: false,
        left_out: 0,
    };
    let result = steps.take_all().await;
    let ending = steps.end(result);
    series.end(&ending.total).await;
    Ok(ending)
}

impl Steps<'_> {
    async fn take_all(&mut self) -> Result<(), EarlyEnd> {
        let (from, to) = (&self.upgrade.findings.from, &self.upgrade.findings.to);
        if to.kops.minor() < FIRST_KOPS_WITH_RECONCILE && from.kubernetes.minor() < to.kubernetes.minor() {
            self.warn(format!(
                "kOps {} updates all groups at once, so a worker that is launched before the control plane is rolled is ahead of it",
                to.kops
            ));
        }
        let steps = Step::all(to.kops.minor());
        for (index, &step) in steps.iter().enumerate() {
            let title = format!("step {} of {}: {}", index + 1, steps.len(), step.describe());
            self.check_may_go_on(&title).await?;
            output::stream(self.upgrade.job.output, &super::Event::Step { step });
            terminal::log(&format!("Reconcile, {title}"));
            match step {
                Step::UpdateControlPlane => self.update(Update::ControlPlane).await,
                Step::RollControlPlane => self.roll(Stage::ControlPlane).await,
                Step::AwaitControlPlane => self.await_control_plane().await,
                Step::Update => self.update(Update::Everything).await,
                Step::Roll => self.roll_the_rest().await,
                Step::Prune => self.prune().await,
                Step::Validate => self.validate().await,
            }?;
        }
        Ok(())
    }

    /// kOps is not stopped for a signal. Half an update can leave a group whose new instances do not boot.
    async fn update(&mut self, update: Update) -> Result<(), EarlyEnd> {
        let upgrade = self.upgrade;
        if update != Update::Prune
            && upgrade.job.steering.until.is_some_and(|until| until <= Timestamp::now())
        {
            return Err(EarlyEnd::Limit);
        }
        let is_current =
            self.read(async || upgrade.findings.is_current(&roll::connect(self.located())).await).await?;
        if !is_current {
            return Err(failed("the Cluster was edited after the upgrade was checked".into()));
        }
        self.check_may_go_on("`kops update cluster`").await?;
        self.has_changed = true;
        let tell_of_stop = async {
            self.stop.requested().await;
            terminal::say("Stopping once kOps has finished. A second interrupt stops at once.");
            std::future::pending().await
        };
        let apply = until_interrupted(
            tell_of_stop,
            self.began,
            upgrade.job.policy.timeout,
            upgrade.kops.apply(update),
        );
        let result =
            self.series.hold_during(apply).await.map_err(interrupted).and_then(|it| it.map_err(failed));
        result.inspect_err(|_| self.warn("kOps may have applied a part of its changes".into()))
    }

    async fn roll(&mut self, stage: Stage) -> Result<(), EarlyEnd> {
        let mut job = self.upgrade.job.clone();
        job.steering.stage = Some(stage);
        for (plan, report) in &self.rolls {
            job.steering.limit =
                job.steering.limit.map(|limit| limit.saturating_sub(report.summary.replaced));
            forget_replaced_names(&mut job.policy.selection, plan);
        }
        let make_plan = async || {
            roll::make_plan(self.located(), job.policy.clone(), job.steering.clone(), Depth::Complete).await
        };
        let (live, mut plan) = self.read(make_plan).await?;
        plan.ignore_blockers(job.ignored);
        // Marks in other groups are left to the second roll, which goes on from them.
        let has_work = match stage {
            Stage::ControlPlane => plan.groups.iter().any(|group| group.open),
            _ => plan.has_work(),
        };
        if !has_work {
            terminal::log("Nothing to roll");
            self.rolls.push((plan, Summary::untouched(Outcome::Done, None, 0).into()));
            return Ok(());
        }
        if job.steering.limit == Some(0) && plan.to_replace() > 0 {
            self.left_out = plan.to_replace();
            return Err(EarlyEnd::Limit);
        }
        // The plan is only for show, and must not keep a half-upgraded cluster from being finished.
        if let Err(error) = roll::announce(job.output, &plan) {
            self.warn(error.message);
        }
        let report = roll::carry_out(&job, &live, &plan, self.stop.clone(), self.began).await;
        let (outcome, error) = (report.summary.outcome, report.summary.error.clone());
        let result = match outcome {
            Outcome::Done if report.is_partial => Err(EarlyEnd::Limit),
            Outcome::Done => Ok(()),
            _ => Err(EarlyEnd::Other(outcome, error)),
        };
        if !matches!(outcome, Outcome::Refused | Outcome::Error) {
            closing::lines(&plan, &report).iter().for_each(|line| terminal::say(line));
        }
        self.rolls.push((plan, report));
        result
    }

    async fn await_control_plane(&self) -> Result<(), EarlyEnd> {
        let target = &self.upgrade.findings.to.kubernetes;
        let look = async || {
            let snapshot = self.read_machines().await.map_err(no_answer)?;
            machines::why_workers_must_wait(&snapshot, target).map_or(Ok(()), Err)
        };
        self.wait_for(WaitKind::ControlPlane, look).await
    }

    async fn roll_the_rest(&mut self) -> Result<(), EarlyEnd> {
        self.roll(Stage::Rest).await?;
        self.count_left_out().await
    }

    /// Old instances may still need what a prune deletes.
    async fn prune(&mut self) -> Result<(), EarlyEnd> {
        if self.left_out > 0 {
            terminal::log(&format!("Nothing is pruned while {} instance(s) are outdated", self.left_out));
            return Ok(());
        }
        self.update(Update::Prune).await?;
        self.count_left_out().await
    }

    /// Fails if an instance is outdated although the roll covered it, as when kOps had held the workers back.
    async fn count_left_out(&mut self) -> Result<(), EarlyEnd> {
        let snapshot = self.read(async || self.read_machines().await).await?;
        let groups = || {
            self.rolls.iter().flat_map(|(plan, _)| &plan.groups).filter(|it| it.limits.drain_and_terminate)
        };
        let replaced: BTreeSet<InstanceId> =
            groups().flat_map(|it| it.selected()).map(|it| it.id.clone()).collect();
        let is_by_name = !self.upgrade.job.policy.selection.instances.is_empty();
        let (covered, left_out): (Vec<_>, Vec<_>) = machines::outdated(&snapshot, &replaced)
            .partition(|(group, _)| !is_by_name && groups().any(|rolled| rolled.name == *group.name()));
        self.left_out = covered.len() + left_out.len();
        match covered.first() {
            None => Ok(()),
            Some((group, instance)) => Err(failed(format!(
                "{} instance(s) have become outdated since the roll began, such as {} in {}",
                covered.len(),
                instance.id,
                group.name()
            ))),
        }
    }

    async fn validate(&self) -> Result<(), EarlyEnd> {
        let policy = &self.upgrade.job.policy;
        if policy.cloud_only {
            terminal::log(
                "With --cloudonly nothing is validated; run `kubectl kops-validate` once the API is up",
            );
            return Ok(());
        }
        let look = async || {
            let verdict = validate_once(&roll::connect(self.located()), 0).await;
            if verdict.is_healthy() {
                Ok(())
            } else {
                Err(format!("the cluster to validate: {}", verdict.summary()))
            }
        };
        match self.poll(WaitKind::Boot, look).await? {
            Ok(()) => Ok(()),
            Err(why) if policy.fail_on_validate_error => Err(failed(why)),
            Err(why) => {
                self.warn(why);
                Ok(())
            }
        }
    }

    /// kOps may have changed the API's address, so each step finds the cluster afresh.
    fn located(&self) -> Arc<Located> {
        self.upgrade.located.refreshed().into()
    }

    async fn read_machines(&self) -> Result<Snapshot, Error> {
        machines::read(&roll::connect(self.located()), self.upgrade.job.policy.cloud_only).await
    }

    /// Tries a read until it succeeds. Giving up at the first error would leave the cluster half upgraded.
    async fn read<T>(&self, read: impl AsyncFn() -> Result<T, Error>) -> Result<T, EarlyEnd> {
        self.wait_for(WaitKind::Outage, async || read().await.map_err(no_answer)).await
    }

    async fn wait_for<T>(
        &self,
        kind: WaitKind,
        look: impl AsyncFn() -> Result<T, String>,
    ) -> Result<T, EarlyEnd> {
        self.poll(kind, look).await?.map_err(failed)
    }

    /// Repeats `look`, whose error says what is awaited. The inner error is that `--validation-timeout` ran out.
    async fn poll<T>(
        &self,
        kind: WaitKind,
        look: impl AsyncFn() -> Result<T, String>,
    ) -> Result<Result<T, String>, EarlyEnd> {
        let limit = self.upgrade.job.policy.validation_timeout;
        let (mut waited, mut last_message) = (Duration::ZERO, String::new());
        loop {
            let began = Instant::now();
            let message = match self.interruptible(self.series.hold_during(look())).await? {
                Ok(value) => return Ok(Ok(value)),
                Err(message) => message,
            };
            waited += began.elapsed();
            if waited >= limit {
                return Ok(Err(format!("gave up after waiting {} for {message}", show(limit))));
            }
            if message != last_message {
                self.console.emit(Event::Waiting {
                    group: None,
                    instance: None,
                    kind,
                    message: message.clone(),
                });
            }
            self.interruptible(sleep(POLL_INTERVAL)).await?;
            waited += POLL_INTERVAL;
            self.check_may_go_on(&message).await?;
            last_message = message;
        }
    }

    async fn check_may_go_on(&self, next: &str) -> Result<(), EarlyEnd> {
        let checked = self.interruptible(self.series.check_may_go_on(next)).await?;
        checked.map_err(|(outcome, why)| EarlyEnd::Other(outcome, Some(why)))
    }

    async fn interruptible<T>(&self, work: impl Future<Output = T>) -> Result<T, EarlyEnd> {
        let timeout = self.upgrade.job.policy.timeout;
        until_interrupted(self.stop.requested(), self.began, timeout, work).await.map_err(interrupted)
    }

    fn warn(&self, message: String) {
        self.console.emit(Event::Warning { message });
    }

    /// Adds up the rolls.
    fn end(self, result: Result<(), EarlyEnd>) -> Ending {
        let is_at_limit = matches!(result, Err(EarlyEnd::Limit));
        let (outcome, error) = match result {
            Ok(()) | Err(EarlyEnd::Limit) => (Outcome::Done, None),
            Err(EarlyEnd::Other(Outcome::Refused | Outcome::Error, error)) if self.has_changed => {
                (Outcome::Failed, error)
            }
            Err(EarlyEnd::Other(outcome, error)) => (outcome, error),
        };
        let mut total = Report::from(Summary::untouched(outcome, error, self.left_out));
        total.is_partial = outcome == Outcome::Done && (is_at_limit || self.left_out > 0);
        total.summary.seconds = self.began.elapsed().as_secs_f64();
        for (_, report) in &self.rolls {
            total.was_rolled_back |= report.was_rolled_back;
            total.summary.replaced += report.summary.replaced;
            total.summary.remaining += report.summary.remaining;
            total.summary.notes.extend(report.summary.notes.iter().cloned());
            for (cause, seconds) in &report.summary.seconds_by_cause {
                *total.summary.seconds_by_cause.entry(cause).or_default() += seconds;
            }
        }
        let (took, replaced) = (show(self.began.elapsed()), total.summary.replaced);
        let to = &self.upgrade.findings.to;
        let last_line = match outcome {
            _ if !self.has_changed => NOTHING_CHANGED.into(),
            Outcome::Done if !total.is_partial => format!(
                "Reconcile completed in {took}: {replaced} instance(s) replaced. The cluster has kOps {} and Kubernetes {}.",
                to.kops, to.kubernetes
            ),
            _ => format!("The reconcile is unfinished after {took}. Running it again goes on from here."),
        };
        let rolls = self.rolls.into_iter().filter(|(plan, _)| plan.to_replace() > 0).collect();
        Ending { total, rolls, last_line }
    }
}

fn interrupted(interrupt: Interrupt) -> EarlyEnd {
    match interrupt {
        Interrupt::Stopped => EarlyEnd::Other(Outcome::Stopped, None),
        Interrupt::TimedOut(limit) => {
            failed(format!("the reconcile did not finish within --timeout {}", show(limit)))
        }
    }
}

fn no_answer(error: Error) -> String {
    format!("a good answer: {}", error.message)
}

/// A plan refuses the name of an instance that is gone, so the second roll must not be given those of `earlier`.
fn forget_replaced_names(selection: &mut kops_roll::Selection, earlier: &Plan) {
    if selection.instances.is_empty() {
        return;
    }
    for instance in earlier.instances().filter(|instance| instance.selected) {
        selection.instances.remove(instance.id.as_str());
        selection.instances.retain(|name| instance.node.as_ref().is_none_or(|node| node.as_str() != name));
    }
    selection.exact = selection.instances.is_empty();
}

//! The steps of `reconcile --yes`, under one lock.

mod end;
mod wait;

use std::{collections::BTreeSet, sync::Arc};

use crate::kops::Update;
use jiff::Timestamp;
use kops_cli::{Error, Stop, output, terminal};
use kops_cluster::{Live, Located, validate_once};
use kops_model::{InstanceId, snapshot::Snapshot};
use kops_roll::{
    Depth, Frontend, Plan, Series, WaitKind,
    event::{Event, Outcome, Summary},
    report::Report,
    steering::Stage,
};
use tokio::time::Instant;

use self::wait::no_answer;
use super::{
    Ending, Upgrade, machines,
    order::{Order, Step},
};
use crate::{closing, console::Console, roll};

/// Why the steps end before the last is done.
enum EarlyEnd {
    /// `--limit` or `--until` is reached, or the flags leave out a part of the control plane.
    Limit,
    /// With the error, if there is one.
    Other(Outcome, Option<String>),
}

fn failed(why: String) -> EarlyEnd {
    EarlyEnd::Other(Outcome::Failed, Some(why))
}

struct Steps<'a> {
    upgrade: &'a Upgrade<'a>,
    order: &'a Order,
    series: &'a Series<'a, Live, Console<'a>>,
    console: &'a Console<'a>,
    stop: &'a Stop,
    began: Instant,
    rolls: Vec<(Plan, Report)>,
    /// Whether kOps has been started with `--yes`.
    has_changed: bool,
    /// Whether the second roll is done. The Lease has then forgotten what `--force` or `--instance` selected.
    has_rolled_all: bool,
    autoscaler_is_paused: bool,
    /// How many outdated instances the flags or `drainAndTerminate` have kept from being replaced.
    left_out: usize,
}

/// `foreseen` is the plan of both rolls. Fails only if nothing was changed.
pub(super) async fn run(
    upgrade: &Upgrade<'_>,
    foreseen: &Plan,
    order: &Order,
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
        order,
        series: &series,
        console: &console,
        stop,
        began,
        rolls: Vec::new(),
        has_changed: false,
        has_rolled_all: false,
        autoscaler_is_paused: false,
        left_out: 0,
    };
    let result = steps.take_all().await;
    let ending = steps.end(foreseen.to_replace(), result);
    series.end(&ending.total).await;
    Ok(ending)
}

impl Steps<'_> {
    async fn take_all(&mut self) -> Result<(), EarlyEnd> {
        self.order.warnings.iter().for_each(|warning| self.warn(warning.clone()));
        let steps = &self.order.steps;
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

    /// kOps is not stopped for a signal, nor for `--timeout`. Half an update can leave a group whose new instances do not boot.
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
            return Err(failed("a spec was edited after the upgrade was checked".into()));
        }
        self.check_may_go_on("`kops update cluster`").await?;
        self.has_changed = true;
        let tell_of_stop = async {
            self.stop.requested().await;
            terminal::say("Stopping once kOps has finished. A second interrupt stops at once.");
            std::future::pending().await
        };
        let apply = async {
            tokio::select! { never = tell_of_stop => never, result = upgrade.kops.apply(update) => result }
        };
        self.autoscaler_is_paused |= update == Update::ControlPlane && self.order.pauses_autoscaler;
        if let Err(why) = self.series.hold_during(apply).await {
            self.warn("kOps may have applied a part of its changes".into());
            return Err(failed(why));
        }
        self.autoscaler_is_paused &= update == Update::ControlPlane;
        Ok(())
    }

    async fn roll(&mut self, stage: Stage) -> Result<(), EarlyEnd> {
        let mut job = self.upgrade.job.clone();
        job.steering.stage = Some(stage);
        for (plan, report) in &self.rolls {
            job.steering.limit =
                job.steering.limit.map(|limit| limit.saturating_sub(report.summary.replaced));
            forget_replaced_names(&mut job.policy.selection, plan);
        }
        let make_plan = async || job.make_plan(self.located(), Depth::Complete).await;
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
        // `--timeout` counts from the start of the reconcile, but we tell the time of this roll alone.
        let roll_began = Instant::now();
        let mut report = roll::carry_out(&job, &live, &plan, self.stop.clone(), self.began).await;
        report.summary.seconds = roll_began.elapsed().as_secs_f64();
        let (outcome, error) = (report.summary.outcome, report.summary.error.clone());
        let result = match outcome {
            Outcome::Done if report.is_partial => Err(EarlyEnd::Limit),
            Outcome::Done => Ok(()),
            _ => Err(EarlyEnd::Other(outcome, error)),
        };
        if !matches!(outcome, Outcome::Refused | Outcome::Error) {
            closing::lines(&plan, &report, "This step is done").iter().for_each(|line| terminal::say(line));
        }
        self.rolls.push((plan, report));
        result
    }

    async fn await_control_plane(&self) -> Result<(), EarlyEnd> {
        let target = &self.upgrade.findings.to.kubernetes;
        if let Some(instance) = &self.order.left_behind {
            terminal::log(&format!(
                "The workers are left as they are, since {instance} does not run {target}"
            ));
            return Err(EarlyEnd::Limit);
        }
        let look = async || {
            let snapshot = self.read_machines().await.map_err(no_answer)?;
            machines::why_workers_must_wait(&snapshot, target).map_or(Ok(()), Err)
        };
        self.wait_for(WaitKind::ControlPlane, look).await
    }

    async fn roll_the_rest(&mut self) -> Result<(), EarlyEnd> {
        let findings = &self.upgrade.findings;
        let held_back =
            self.read(async || findings.group_held_back(&roll::connect(self.located())).await).await?;
        if let Some((group, version)) = held_back {
            return Err(failed(format!(
                "kOps has held {group} at Kubernetes {version}, since it sees an old control-plane Node in the context {}",
                self.upgrade.located.name
            )));
        }
        self.roll(Stage::Rest).await?;
        self.has_rolled_all = true;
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

    fn warn(&self, message: String) {
        self.console.emit(Event::Warning { message });
    }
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

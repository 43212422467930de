//! `reconcile`: applies the specs with kOps and rolls the cluster, the control plane first.
//!
//! It keeps no record of its own. Each step is safe to repeat, and a roll resumes by itself, so running the
//! command again is the whole recovery.

mod machines;
mod order;
mod preview;
mod steps;

use std::sync::Arc;

use clap::Args;
use kops_cli::{
    Error, Exit, Stop,
    output::{self, Format},
    progress, terminal,
};
use kops_cluster::{Connection, Located};
use kops_roll::{
    Depth, Plan,
    blocker::Kind,
    event::{Outcome, Summary},
    report::{DetailedEvent, Report},
    steering::{ForeseenUpdate, Stage},
};
use kops_upgrade::{Check, Purpose, RuleIdParser, Severity};
use serde::Serialize;
use tokio::time::Instant;

use self::order::{Order, Step};
use crate::{
    flags::RollFlags,
    kops::Kops,
    refill,
    roll::{self, Job},
    summary::SummaryFile,
};

const NOTHING_CHANGED: &str = "Nothing was changed.";

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// Waive a rule of the upgrade check; repeatable, or a comma list
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = RuleIdParser, hide_possible_values = true)]
    ignore: Vec<String>,
    /// Let kOps update a cluster that a newer kOps has updated
    #[arg(long)]
    allow_kops_downgrade: bool,
    #[command(flatten)]
    pub(crate) roll: RollFlags,
}

/// The events that only this command has.
#[derive(Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub(crate) enum Event<'a> {
    UpgradeChecked(&'a kops_upgrade::Report),
    Step { step: Step },
    RollFinished(&'a Report),
}

/// What is known once the upgrade has been checked.
struct Upgrade<'a> {
    job: Job<'a>,
    located: Arc<Located>,
    kops: Kops,
    findings: kops_upgrade::Report,
}

/// How a run with `--yes` ended.
struct Ending {
    total: Report,
    rolls: Vec<(Plan, Report)>,
    last_line: String,
}

/// The ending of a run that changed nothing.
impl From<Summary> for Ending {
    fn from(summary: Summary) -> Self {
        Self { total: summary.into(), rolls: Vec::new(), last_line: NOTHING_CHANGED.into() }
    }
}

/// The ending of a run that `error` kept from changing anything.
impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        let outcome = match error.exit {
            Exit::No => Outcome::Refused,
            Exit::Stopped => Outcome::Stopped,
            Exit::Yes | Exit::Unknown => Outcome::Error,
        };
        Summary::untouched(outcome, Some(error.message), 0).into()
    }
}

pub(crate) async fn run(flags: &Flags, stop: Stop) -> Result<Exit, Error> {
    let (job, began) = (flags.roll.job(), Instant::now());
    let (yes, output) = (job.yes, job.output);
    let mut summary_file = None;
    let upgrade = stop.or(async {
        summary_file = job.summary.map(SummaryFile::open).transpose()?;
        Upgrade::check(flags, job).await
    });
    let upgrade = upgrade.await;
    if !yes {
        return preview::run(upgrade, summary_file, &stop).await;
    }
    let (title, ending) = match upgrade {
        Ok(upgrade) => (upgrade.title(), upgrade.carry_out(&stop, began).await.unwrap_or_else(Ending::from)),
        Err(error) => ("Reconcile".into(), error.into()),
    };
    terminal::say(&ending.last_line);
    summary_file.into_iter().for_each(|file| file.write_series(&title, &ending.total, &ending.rolls));
    output::stream(output, &DetailedEvent::Finished(ending.total.clone().into()));
    progress::exit(ending.total.summary)
}

impl<'a> Upgrade<'a> {
    /// Asks kOps for its version, and checks the upgrade with it to the Kubernetes in the spec.
    async fn check(flags: &'a Flags, job: Job<'a>) -> Result<Self, Error> {
        let located = job.cluster.locate(false)?;
        let no_store = "kOps needs its state store: set KOPS_STATE_STORE, or pass --state";
        let mut kops = Kops::new(&flags.roll.run.kops, job.cluster, &located)
            .ok_or_else(|| Error::new(Exit::Unknown, no_store))?;
        kops.allows_downgrade = flags.allow_kops_downgrade;
        let mut check = Check::new(kops.version().await?);
        let spinner = terminal::bar("{spinner} {wide_msg}", 0, None);
        spinner.set_message(format!("Checking the upgrade of {}", terminal::one_line(&located.name)));
        (check.purpose, check.cloud_only) = (Purpose::Reconcile, job.policy.cloud_only);
        check.ignored = flags.ignore.clone();
        if flags.allow_kops_downgrade {
            check.ignored.push("kops-downgrade".into());
        }
        let findings = check.of_cluster(&roll::connect(located.clone())).await?;
        Ok(Self { job, located, kops, findings })
    }

    fn title(&self) -> String {
        let to = &self.findings.to;
        format!("Reconcile of {} with kOps {} and Kubernetes {}", self.located.name, to.kops, to.kubernetes)
    }

    /// Fails if the check found an error, or could not be completed.
    fn require_no_errors(&self) -> Result<(), Error> {
        match self.findings.passes(Severity::Error) {
            Ok(true) => Ok(()),
            Ok(false) => {
                let ids = self.findings.error_ids().join(", ");
                Err(Error::new(
                    Exit::No,
                    format!("the upgrade check found {ids}; deal with each, or waive it with --ignore"),
                ))
            }
            Err(error) if self.job.policy.cloud_only => Err(error),
            Err(Error { exit, message }) => Err(Error::new(
                exit,
                format!(
                    "{message}\nIf the API is restarting, run this again once it is back. To replace a control plane that stays down, add --cloudonly --role control-plane."
                ),
            )),
        }
    }

    /// The plan of both rolls together, as far as it can be told before kOps has run.
    async fn foresee(&self, depth: Depth) -> Result<Plan, Error> {
        let (from, to) = (&self.findings.from, &self.findings.to);
        let mut steering = self.job.steering.clone();
        steering.foreseen =
            Some(ForeseenUpdate::new((&from.kops, &to.kops), (&from.kubernetes, &to.kubernetes)));
        let (_, mut plan) = roll::make_plan(
            self.located.clone(),
            Some(Arc::new(refill::Foreseen)),
            self.job.policy.clone(),
            steering,
            depth,
        )
        .await?;
        plan.ignore_blockers(self.job.ignored);
        // kOps' update may lift these. If it does not, they block the roll that follows it.
        plan.ignore_blockers(&[Kind::RolledBack, Kind::EtcdManifest]);
        plan.warnings.retain(|warning| warning.kind != "not-applied");
        Ok(plan)
    }

    async fn order(&self, foreseen: &Plan) -> Result<Order, Error> {
        let snapshot =
            machines::read(&roll::connect(self.located.clone()), self.job.policy.cloud_only).await?;
        Ok(Order::of(&self.findings, &snapshot, foreseen))
    }

    /// Fails if these steps could let a worker get ahead of the control plane, or could upgrade nothing.
    async fn require_sound_order(&self, order: &Order, foreseen: &Plan) -> Result<(), Error> {
        let refuse = |message| Err(Error::new(Exit::No, message));
        let rolls_control_plane =
            foreseen.groups.iter().any(|group| Stage::is_control_plane(group.role) && group.to_replace() > 0);
        if let Some(instance) = &order.left_behind
            && !rolls_control_plane
        {
            return refuse(format!(
                "the control plane must be upgraded first, and the flags or drainAndTerminate leave out {instance}"
            ));
        }
        if order.relies_on_kops
            && let Err(fault) =
                async { Connection::new(self.located.as_kops_sees_it().into()).client().await?.nodes().await }
                    .await
        {
            return refuse(format!(
                "kOps updates all groups at once here, so it must see the Nodes through the context {}, or it would upgrade the workers first; \
                 run `kops export kubeconfig --admin`. We {fault}",
                self.located.name
            ));
        }
        Ok(())
    }

    /// Fails only if nothing was changed.
    async fn carry_out(&self, stop: &Stop, began: Instant) -> Result<Ending, Error> {
        match self.job.output {
            Format::Table => output::print_for_people(&(self.findings.text() + "\n"))?,
            format => output::stream(format, &Event::UpgradeChecked(&self.findings)),
        }
        self.require_no_errors()?;
        let plan = stop.or(self.foresee(Depth::Complete)).await?;
        let order = stop.or(self.order(&plan)).await?;
        stop.or(self.require_sound_order(&order, &plan)).await?;
        steps::run(self, &plan, &order, stop, began).await
    }
}

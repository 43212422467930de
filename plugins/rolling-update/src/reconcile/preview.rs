//! `reconcile` without `--yes`: the findings, kOps' own dry run, and our plan.

use kops_cli::{Error, Exit, Stop, terminal};
use kops_roll::{Depth, Plan};
use serde::Serialize;

use super::Upgrade;
use crate::{preview, summary::SummaryFile};

#[derive(Serialize)]
struct Preview<'a> {
    upgrade: &'a kops_upgrade::Report,
    kops: KopsResult,
    plan: &'a Plan,
    warnings: Vec<String>,
}

/// The result of kOps' dry run.
#[derive(Serialize, Default)]
#[serde(rename_all = "camelCase")]
struct KopsResult {
    output: String,
    /// Absent if it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    has_changes: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub(super) async fn run(
    upgrade: Result<Upgrade<'_>, Error>,
    summary_file: Option<SummaryFile>,
    stop: &Stop,
) -> Result<Exit, Error> {
    let prepare = async {
        let upgrade = upgrade?;
        let plan = upgrade.foresee(Depth::Preview).await?;
        let order = upgrade.order(&plan).await?;
        let is_sound = upgrade.require_sound_order(&order, &plan).await;
        let kops = dry_run(&upgrade).await;
        Ok((upgrade, plan, kops, order.warnings, is_sound))
    };
    let (upgrade, plan, kops, warnings, is_sound) = match stop.or(prepare).await {
        Ok(prepared) => prepared,
        Err(error) => {
            summary_file.into_iter().for_each(|file| file.write_failure(&error));
            return Err(error);
        }
    };
    summary_file.into_iter().for_each(|file| file.write(&plan, None));
    let preview = Preview { upgrade: &upgrade.findings, kops, plan: &plan, warnings };
    let verdict = upgrade.require_no_errors().and(is_sound).and_then(|()| match &preview.kops.error {
        Some(error) => Err(Error::new(Exit::No, error)),
        None => Ok(()),
    });
    upgrade.job.output.print(&preview, || preview.render(verdict.is_ok()))?;
    verdict?;
    Ok(if upgrade.job.exit_code && preview.has_work() { Exit::No } else { Exit::Yes })
}

async fn dry_run(upgrade: &Upgrade<'_>) -> KopsResult {
    let spinner = terminal::bar("{spinner} {elapsed:>3} {wide_msg}", 0, None);
    spinner.set_message("Running `kops update cluster` as a dry run");
    match upgrade.kops.dry_run().await {
        Ok(run) => KopsResult { output: run.output, has_changes: Some(run.has_changes), error: None },
        Err(error) => KopsResult { error: Some(error), ..KopsResult::default() },
    }
}

impl Preview<'_> {
    fn has_work(&self) -> bool {
        self.kops.has_changes != Some(false) || self.plan.has_work()
    }

    fn render(&self, may_run: bool) -> String {
        let dry_run = self.kops.error.as_deref().unwrap_or(self.kops.output.trim_end());
        let mut text = self.upgrade.text();
        text += &format!("\nKOPS' DRY RUN\n{dry_run}\n\nROLL\n{}", preview::tables(self.plan));
        if self.kops.has_changes == Some(true) {
            text += "\nAny other group whose launch template kOps changes is rolled too.\n";
        }
        text.extend(self.warnings.iter().map(|warning| format!("\nWarning: {warning}.\n")));
        match (may_run, self.has_work()) {
            (false, _) => text,
            (true, false) => text + "\nNo reconcile required.\n",
            (true, true) => text + "\nMust specify --yes to reconcile.\n" + preview::refusal(self.plan),
        }
    }
}

//! Runs all the rules and builds the report.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::Skipped;

use super::{
    check::Purpose,
    context::Upgrade,
    path,
    report::{Finding, Report, Severity, Step},
    rule::When,
    rules,
};

/// Runs the rules on the whole upgrade, and then on each step of its path, because a rule that covers only
/// some releases may apply on the way and not at the target.
///
/// The findings of the rules in `ignored_ids` go to the report's `ignored` list, and do not shape the path.
pub(super) fn evaluate(upgrade: &Upgrade, ignored_ids: &[String]) -> Report {
    let is_ignored = |id: &str| ignored_ids.iter().any(|ignored| ignored == id);
    let mut merged = MergedFindings::default();
    let mut skipped = skipped_rules(upgrade);
    let mut kops_stops = Vec::new();
    let mut before_first_step = Vec::new();
    for rule in rules::all() {
        let findings = rule.findings(upgrade);
        if !findings.is_empty() && !is_ignored(rule.id) {
            kops_stops.extend(rule.fix_with_kops);
        }
        if rule.when == When::Always && !rules::is_about_the_path(rule) {
            before_first_step.extend(findings.clone());
        }
        merged.add(findings);
    }

    let mut steps = Vec::new();
    let mut listed = ListedFixes::default();
    let mut from = upgrade.from;
    let step_targets = path::step_targets(upgrade.from, upgrade.to, &kops_stops);
    for to in &step_targets {
        let step = Upgrade { from, to, ..*upgrade };
        let step_rules = rules::all().filter(|rule| rule.when != When::Always);
        let mut findings: Vec<_> = step_rules.flat_map(|rule| rule.findings(&step)).collect();
        findings.append(&mut before_first_step);
        steps.push(Step {
            versions: to.clone(),
            fix: listed.add(findings.iter().filter(|finding| !is_ignored(finding.id))),
            change_kops: from.kops.precedes(&to.kops),
            commands: path::commands(&step),
        });
        merged.add(findings);
        skipped.extend(skipped_rules(&step));
        from = to;
    }

    // The only step would be the command that is running.
    if upgrade.purpose == Purpose::Reconcile && steps.len() == 1 {
        steps.clear();
    }
    let (ignored, findings) = merged.into_sorted().into_iter().partition(|finding| is_ignored(finding.id));
    Report {
        cluster: upgrade.documents.name().to_owned(),
        from: upgrade.from.clone(),
        to: upgrade.to.clone(),
        findings,
        ignored,
        path: steps,
        skipped: skipped.into_iter().collect(),
        source_error: upgrade.live.first_error().cloned(),
        specs: upgrade.documents.specs(),
    }
}

/// The rules that cover this upgrade but lack their live data.
fn skipped_rules(upgrade: &Upgrade) -> BTreeSet<Skipped> {
    rules::all()
        .filter(|rule| rule.covers(upgrade))
        .filter_map(|rule| Some(Skipped::new(rule.id, rule.why_skipped(upgrade.live)?)))
        .collect()
}

/// The findings of all runs, keyed by rule id, field and value. Of several with one key, the worst is kept.
#[derive(Default)]
struct MergedFindings(BTreeMap<(&'static str, String, String), Finding>);

impl MergedFindings {
    fn add(&mut self, findings: Vec<Finding>) {
        for finding in findings {
            let key = (finding.id, finding.field.clone(), finding.value.clone());
            if self.0.get(&key).is_none_or(|earlier| finding.severity.is_worse_than(earlier.severity)) {
                self.0.insert(key, finding);
            }
        }
    }

    fn into_sorted(self) -> Vec<Finding> {
        let mut findings: Vec<_> = self.0.into_values().collect();
        findings.sort();
        findings
    }
}

/// What earlier steps have told the user to deal with, by rule and place, each with its worst severity so far.
#[derive(Default)]
struct ListedFixes(BTreeMap<(&'static str, String), Severity>);

impl ListedFixes {
    /// Takes one step's findings, and returns the rule ids to list for that step. A rule is listed at the
    /// first step where it gives a warning or an error, and again for a new place or a worse severity.
    fn add<'a>(&mut self, findings: impl Iterator<Item = &'a Finding>) -> Vec<&'static str> {
        let mut ids = BTreeSet::new();
        for finding in findings.filter(|finding| finding.severity.is_at_least(Severity::Warning)) {
            let key = (finding.id, finding.field.clone());
            if self.0.get(&key).is_none_or(|listed| finding.severity.is_worse_than(*listed)) {
                self.0.insert(key, finding.severity);
                ids.insert(finding.id);
            }
        }
        ids.into_iter().collect()
    }
}

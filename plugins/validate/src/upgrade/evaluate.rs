//! Applies the rules to an upgrade as a whole, and to each step of its path.

use std::collections::{BTreeMap, BTreeSet};

use kops_model::Skipped;

use super::{
    context::Upgrade,
    finding::{Finding, Report, Severity},
    path::{self, Step},
    rules::{self, When},
};

/// Judges `whole`. The findings of the rules in `ignore` are set aside, not dropped.
pub(super) fn evaluate(whole: Upgrade, ignore: &[String]) -> Report {
    let is_ignored = |id: &str| ignore.iter().any(|ignored| ignored == id);
    let mut found = Found::default();
    let mut stops = Vec::new();
    for rule in rules::all() {
        let findings = rule.findings(&whole);
        stops.extend(rule.fix_with_kops.filter(|_| !findings.is_empty() && !is_ignored(rule.id)));
        found.add(findings);
    }
    let mut lacking: BTreeMap<&str, BTreeSet<_>> = BTreeMap::new();
    let mut note_skips = |upgrade: &Upgrade| {
        for rule in rules::all().filter(|rule| rule.applies(upgrade)) {
            if let Some(reason) = rule.needs.iter().find_map(|need| whole.live.why_missing(*need)) {
                lacking.entry(reason).or_default().insert(rule.id);
            }
        }
    };
    note_skips(&whole);

    let waypoints = path::waypoints(whole.from, whole.to, &stops);
    let (mut steps, mut worst_listed) = (Vec::new(), BTreeMap::new());
    for (from, to) in [whole.from].into_iter().chain(&waypoints).zip(&waypoints) {
        let step = Upgrade { from, to, ..whole };
        note_skips(&step);
        // A rule that holds for some releases only may be met on the way, although not at the end.
        let findings: Vec<_> = rules::all()
            .filter(|rule| rule.when != When::Always)
            .flat_map(|rule| rule.findings(&step))
            .collect();
        let mut fix = BTreeSet::new();
        for finding in
            findings.iter().filter(|finding| finding.severity < Severity::Info && !is_ignored(finding.id))
        {
            if worst_listed.get(finding.id).is_none_or(|listed| finding.severity < *listed) {
                worst_listed.insert(finding.id, finding.severity);
                fix.insert(finding.id);
            }
        }
        found.add(findings);
        steps.push(Step {
            versions: to.clone(),
            fix: fix.into_iter().collect(),
            commands: path::commands(whole.documents.name(), whole.roll_command(), from, to),
        });
    }

    let mut findings: Vec<_> = found.0.into_values().collect();
    findings.sort();
    let (ignored, findings) = findings.into_iter().partition(|finding| is_ignored(finding.id));
    let skipped =
        lacking.into_iter().flat_map(|(reason, ids)| ids.into_iter().map(move |id| Skipped::new(id, reason)));
    Report {
        cluster: whole.documents.name().to_owned(),
        from: whole.from.clone(),
        to: whole.to.clone(),
        findings,
        ignored,
        path: steps,
        skipped: skipped.collect(),
    }
}

/// One finding for each rule and place: the worst.
#[derive(Default)]
struct Found(BTreeMap<(&'static str, String, String), Finding>);

impl Found {
    fn add(&mut self, findings: Vec<Finding>) {
        for finding in findings {
            let key = (finding.id, finding.field.clone(), finding.value.clone());
            if self.0.get(&key).is_none_or(|earlier| finding.severity < earlier.severity) {
                self.0.insert(key, finding);
            }
        }
    }
}

//! Tests that generate `docs/upgrade-rules.md`, and check that every rule is filled in.

use std::{collections::BTreeSet, env, fs};

use kops_cli::markdown;

use super::{
    rule::{Rule, When},
    rules::{self, TABLES},
    support::NEWEST_KOPS,
};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/upgrade-rules.md");

fn row(rule: &Rule) -> String {
    let release = rule.release;
    let when = match rule.when {
        When::From => format!("From 1.{release}"),
        When::Through(last) => format!("1.{release} to 1.{last}"),
        When::Crossing => format!("Crossing 1.{release}"),
        When::CrossingKubernetes(minor) => format!("Crossing Kubernetes 1.{minor}"),
        When::Always => "Always".into(),
    };
    let link = rule.link(if rule.when == When::Always { NEWEST_KOPS } else { release });
    let live = if rule.needs.is_empty() { "" } else { ", live" };
    format!(
        "| `{}` | {} | [{when}]({link}){live} | {} | {} |\n",
        rule.id,
        rule.severity,
        markdown::escape(rule.message),
        markdown::escape(rule.remedy)
    )
}

fn page() -> String {
    let mut page = "# Upgrade rules\n\n<!-- Generated: UPDATE_DOCS=1 cargo test --workspace --lib -->\n\n\
        The rules of [`kubectl kops-validate upgrade`](upgrade.md). Versions are kOps' unless said otherwise. A \
        live rule needs the cluster or its store, so `-f` skips it. A finding may have another severity than its \
        rule's usual one.\n"
        .to_owned();
    for (heading, rules) in TABLES {
        page +=
            &format!("\n## {heading}\n\n| Id | Severity | When | What | Remedy |\n|---|---|---|---|---|\n");
        page.extend(rules.iter().map(row));
    }
    page
}

#[test]
fn the_reference_page_is_current() {
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, page()).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == page(), "run UPDATE_DOCS=1 cargo test --workspace --lib");
}

#[test]
fn every_rule_has_its_own_id_a_message_and_a_remedy() {
    let mut ids = BTreeSet::new();
    for rule in rules::all() {
        assert!(ids.insert(rule.id), "{} is used twice", rule.id);
        assert!(
            [rule.message, rule.remedy].iter().all(|text| !text.is_empty() && !text.ends_with('.')),
            "{}",
            rule.id
        );
        assert!(rule.release <= NEWEST_KOPS, "{}", rule.id);
    }
}

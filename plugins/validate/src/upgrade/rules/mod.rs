//! The rules, in files by subject. Each file's tests show every rule of it firing, and just missing.
//!
//! To add a kOps release: extend `support.rs`, add its rules to the tables, and regenerate the reference
//! page with `UPDATE_DOCS=1 cargo test --workspace --lib`.

mod addons;
mod api;
mod clouds;
mod components;
mod machines;
mod networking;
mod runtime;
mod skew;
mod systems;
#[cfg(test)]
mod testing;
mod versions;
mod workloads;

use super::{
    context::Upgrade,
    finding::{Finding, Hit, Severity},
    live::Need,
};

/// The tables, each with the heading of its part of the reference page.
pub(crate) const TABLES: &[(&str, &[Rule])] = &[
    ("Versions", versions::RULES),
    ("API access and DNS", api::RULES),
    ("Networking", networking::RULES),
    ("Kubernetes components and etcd", components::RULES),
    ("Container runtime", runtime::RULES),
    ("Machines", machines::RULES),
    ("Add-ons", addons::RULES),
    ("Clouds and stores", clouds::RULES),
    ("Version skew", skew::RULES),
    ("Operating systems and image volumes", systems::RULES),
    ("Live objects", workloads::RULES),
];

/// Every rule.
pub(crate) fn all() -> impl Iterator<Item = &'static Rule> {
    TABLES.iter().flat_map(|(_, rules)| *rules)
}

/// Which upgrades a rule speaks of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum When {
    /// Those to its release or a later one.
    From,
    /// Those to a release from its own to this minor.
    Through(u64),
    /// Those that go from below its release to it or beyond. This is for a change of default.
    Crossing,
    /// Those to its release or a later one that also go from below this Kubernetes minor to it or beyond.
    CrossingKubernetes(u64),
    /// Any, taken as a whole and not step by step. The rule belongs to no release.
    Always,
}

/// One way in which an upgrade goes wrong.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rule {
    /// Never changes once released, since scripts pass it to `--ignore`.
    pub(crate) id: &'static str,
    /// The kOps minor that brings it.
    pub(crate) release: u64,
    pub(crate) when: When,
    /// The severity of a hit that has none of its own.
    pub(crate) severity: Severity,
    /// What it needs besides the specs. Without all of that it is skipped, and listed as skipped.
    pub(crate) needs: &'static [Need],
    /// What changes or breaks, as a sentence with no full stop.
    pub(crate) message: &'static str,
    /// What to do, likewise.
    pub(crate) remedy: &'static str,
    /// A page to link to, if not its release's notes.
    pub(crate) link: Option<&'static str>,
    /// A kOps minor that the remedy has to be carried out with, so that the path must halt there.
    pub(crate) fix_with_kops: Option<u64>,
    pub(crate) check: fn(&Upgrade) -> Vec<Hit>,
}

impl Rule {
    /// An error, which holds from its release on. Like the other two, it is the base of a table entry:
    /// `Rule { message, remedy, check, ..Rule::error("id", 37) }`.
    pub(crate) const fn error(id: &'static str, release: u64) -> Self {
        let (when, severity) = (When::From, Severity::Error);
        Self {
            id,
            release,
            when,
            severity,
            needs: &[],
            message: "",
            remedy: "",
            link: None,
            fix_with_kops: None,
            check: |_| Vec::new(),
        }
    }

    /// A warning, for an upgrade that crosses its release.
    pub(crate) const fn warning(id: &'static str, release: u64) -> Self {
        Self { when: When::Crossing, severity: Severity::Warning, ..Self::error(id, release) }
    }

    /// A note, for an upgrade that crosses its release.
    pub(crate) const fn info(id: &'static str, release: u64) -> Self {
        Self { severity: Severity::Info, ..Self::warning(id, release) }
    }

    pub(crate) fn applies(&self, upgrade: &Upgrade) -> bool {
        let reached = upgrade.target_kops() >= self.release;
        match self.when {
            When::From => reached,
            When::Through(last) => reached && upgrade.target_kops() <= last,
            When::Crossing => upgrade.crosses_kops(self.release),
            When::CrossingKubernetes(minor) => reached && upgrade.crosses_kubernetes(minor),
            When::Always => true,
        }
    }

    /// The public page about it, given the release that it is reported under.
    pub(crate) fn link(&self, release: u64) -> String {
        self.link
            .map_or_else(|| format!("https://kops.sigs.k8s.io/releases/1.{release}-notes/"), str::to_owned)
    }

    /// Its findings. None if it does not apply, or lacks something it needs.
    pub(crate) fn findings(&self, upgrade: &Upgrade) -> Vec<Finding> {
        if !self.applies(upgrade) || !self.needs.iter().all(|need| upgrade.live.was_read(*need)) {
            return Vec::new();
        }
        let finding = |hit: Hit| {
            let release = hit.release.unwrap_or(if self.when == When::Always {
                upgrade.target_kops()
            } else {
                self.release
            });
            Finding {
                severity: if hit.unknown { Severity::Warning } else { hit.severity.unwrap_or(self.severity) },
                id: self.id,
                field: hit.field,
                value: hit.value,
                message: hit
                    .detail
                    .map_or_else(|| self.message.to_owned(), |detail| format!("{}: {detail}", self.message)),
                remedy: hit.remedy.unwrap_or_else(|| self.remedy.to_owned()),
                release: format!("1.{release}"),
                link: self.link(release),
                unknown: hit.unknown,
            }
        };
        (self.check)(upgrade).into_iter().map(finding).collect()
    }
}

/// Collects hits, from an `Option` or any iterator, as a rule's `check` returns them.
fn hits(found: impl IntoIterator<Item = Hit>) -> Vec<Hit> {
    found.into_iter().collect()
}

//! What a rule consists of, and how one rule is evaluated.

use super::{
    context::Upgrade,
    hit::Hit,
    live::{LiveData, Need},
    report::{Finding, Severity},
};

/// The `release` of a rule that is [`When::Always`], and so belongs to no kOps release.
pub(crate) const NO_RELEASE: u64 = 0;

/// Which upgrades a rule applies to. An upgrade "crosses" a minor if it starts below that minor and ends
/// at or above it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum When {
    /// The target kOps is the rule's release or a later one.
    From,
    /// The target kOps is between the rule's release and this minor, both included.
    Through(u64),
    /// The upgrade crosses the rule's release. This suits a changed default, which takes effect only once.
    Crossing,
    /// The target kOps is the rule's release or a later one, and the upgrade crosses this Kubernetes minor.
    CrossingKubernetes(u64),
    /// Every upgrade. The rule runs on the whole upgrade only, and not again on each step of the path.
    Always,
}

/// One way in which an upgrade can break or change a cluster.
///
/// A table entry sets the fields that it needs, and takes the rest from [`Rule::error`], [`Rule::warning`]
/// or [`Rule::info`]:
///
/// ```text
/// Rule {
///     message: "Kubernetes 1.24 removed the API server's insecure port flag",
///     remedy: "Remove spec.kubeAPIServer.insecurePort",
///     only_if: |upgrade| upgrade.target_kubernetes() >= 24,
///     check: |upgrade| hits(upgrade.spec("kubeAPIServer.insecurePort").hit_if_set()),
///     ..Rule::error("insecure-port", 24)
/// }
/// ```
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rule {
    /// An id never changes once released, since scripts pass it to `--ignore`.
    pub(crate) id: &'static str,
    /// The kOps minor that makes the change.
    pub(crate) release: u64,
    pub(crate) when: When,
    /// The severity of the findings, unless a hit overrides it.
    pub(crate) severity: Severity,
    /// The live data that the check reads. If any of it is missing, the report lists the rule as skipped.
    pub(crate) needs: &'static [Need],
    /// What changes or breaks, as a sentence with no full stop.
    pub(crate) message: &'static str,
    /// What the user should do, as a sentence with no full stop.
    pub(crate) remedy: &'static str,
    /// The page to link to. By default that is the release's notes.
    pub(crate) link: Option<&'static str>,
    /// The kOps minor that the remedy must be carried out with. If the rule fires, the upgrade path gets a
    /// step at that minor.
    pub(crate) fix_with_kops: Option<u64>,
    /// A condition on the cluster as a whole, such as its cloud. If it is false, the rule finds nothing.
    pub(crate) only_if: fn(&Upgrade) -> bool,
    /// Finds the places that are affected.
    pub(crate) check: fn(&Upgrade) -> Vec<Hit>,
}

impl Rule {
    /// The defaults of an error, which applies [from](When::From) its release on.
    pub(crate) const fn error(id: &'static str, release: u64) -> Self {
        Self {
            id,
            release,
            when: When::From,
            severity: Severity::Error,
            needs: &[],
            message: "",
            remedy: "",
            link: None,
            fix_with_kops: None,
            only_if: |_| true,
            check: |_| Vec::new(),
        }
    }

    /// The defaults of a warning, which applies when an upgrade [crosses](When::Crossing) its release.
    pub(crate) const fn warning(id: &'static str, release: u64) -> Self {
        Self { when: When::Crossing, severity: Severity::Warning, ..Self::error(id, release) }
    }

    /// The defaults of a note, which applies when an upgrade [crosses](When::Crossing) its release.
    pub(crate) const fn info(id: &'static str, release: u64) -> Self {
        Self { severity: Severity::Info, ..Self::warning(id, release) }
    }

    /// Whether the rule's [`When`] covers the versions of this upgrade.
    pub(crate) fn covers(&self, upgrade: &Upgrade) -> bool {
        let reaches_release = upgrade.target_kops() >= self.release;
        match self.when {
            When::From => reaches_release,
            When::Through(last) => reaches_release && upgrade.target_kops() <= last,
            When::Crossing => upgrade.crosses_kops(self.release),
            When::CrossingKubernetes(minor) => reaches_release && upgrade.crosses_kubernetes(minor),
            When::Always => true,
        }
    }

    /// Why the rule cannot run, if live data that it needs was not read.
    pub(crate) fn why_skipped<'a>(&self, live: &'a LiveData) -> Option<&'a str> {
        self.needs.iter().find_map(|need| live.why_missing(*need))
    }

    /// The rule's own link, or else the notes of kOps 1.`release`.
    pub(crate) fn link(&self, release: u64) -> String {
        match self.link {
            Some(link) => link.to_owned(),
            None => format!("https://kops.sigs.k8s.io/releases/1.{release}-notes/"),
        }
    }

    /// Evaluates the rule. A rule that does not apply, or is skipped, has no findings.
    pub(crate) fn findings(&self, upgrade: &Upgrade) -> Vec<Finding> {
        if !self.covers(upgrade) || self.why_skipped(upgrade.live).is_some() || !(self.only_if)(upgrade) {
            return Vec::new();
        }
        (self.check)(upgrade).into_iter().map(|hit| self.finding(hit, upgrade)).collect()
    }

    fn finding(&self, hit: Hit, upgrade: &Upgrade) -> Finding {
        let default_release = if self.when == When::Always { upgrade.target_kops() } else { self.release };
        let release = hit.release.unwrap_or(default_release);
        Finding {
            severity: if hit.unknown { Severity::Warning } else { hit.severity.unwrap_or(self.severity) },
            id: self.id,
            field: hit.field,
            value: hit.value,
            message: match hit.detail {
                Some(detail) => format!("{}: {detail}", self.message),
                None => self.message.to_owned(),
            },
            remedy: hit.remedy.unwrap_or_else(|| self.remedy.to_owned()),
            release: format!("1.{release}"),
            link: self.link(release),
            unknown: hit.unknown,
        }
    }
}

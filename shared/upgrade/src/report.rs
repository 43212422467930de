//! What the check reports.

use std::fmt;

use kops_cli::{Error, Exit};
use kops_cluster::Connection;
use kops_model::{Fault, GroupName, Skipped, version::Version};
use serde::Serialize;
use serde_json::Value;

use crate::{read, render};

/// How much a finding matters. The worst sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// kOps refuses, or the cluster breaks
    Error,
    /// Something to do or to review
    Warning,
    /// Something to know
    Info,
}

impl Severity {
    /// Whether this is as severe as `other`, or more so.
    pub(crate) fn is_at_least(self, other: Self) -> bool {
        self <= other
    }

    pub(crate) fn is_worse_than(self, other: Self) -> bool {
        self < other
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A rule that applies at one place, as it is printed. Findings sort by their fields, in this order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Finding {
    pub(crate) severity: Severity,
    /// The rule's id.
    pub(crate) id: &'static str,
    /// The place, such as `spec.docker` or `Node/i-0abc`.
    pub(crate) field: String,
    /// What was found at that place.
    pub(crate) value: String,
    pub(crate) message: String,
    pub(crate) remedy: String,
    /// The kOps release that makes the change.
    pub(crate) release: String,
    pub(crate) link: String,
    /// Whether the check could not tell if the rule applies here.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) unknown: bool,
}

/// The kOps and Kubernetes versions of a cluster at one point of an upgrade.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Versions {
    /// The kOps that updates the cluster.
    pub kops: Version,
    /// The Kubernetes that it runs.
    pub kubernetes: Version,
}

/// One step of the upgrade path: an update of the cluster, with its rolling updates.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Step {
    /// The versions after this step.
    #[serde(flatten)]
    pub(crate) versions: Versions,
    /// The ids of the rules whose errors and warnings must be dealt with before this step.
    pub(crate) fix: Vec<&'static str>,
    /// Whether this step needs another kOps binary than the one before.
    pub(crate) change_kops: bool,
    pub(crate) commands: Vec<String>,
}

/// The result of the check. It serializes as the JSON and YAML output.
#[derive(Debug, Serialize)]
pub struct Report {
    pub(crate) cluster: String,
    /// The versions before the upgrade.
    pub from: Versions,
    /// The versions after it.
    pub to: Versions,
    /// The worst come first.
    pub(crate) findings: Vec<Finding>,
    /// The findings that `--ignore` waived.
    pub(crate) ignored: Vec<Finding>,
    pub(crate) path: Vec<Step>,
    /// The checks that could not be made.
    pub(crate) skipped: Vec<Skipped>,
    /// The first source that was down.
    #[serde(skip)]
    pub(crate) source_error: Option<Fault>,
    /// The `spec` of the Cluster and then of each group, as they were checked.
    #[serde(skip)]
    pub(crate) specs: Vec<Value>,
}

impl Report {
    /// Whether no finding is as bad as `limit`. A source that was down could have hidden one, so then
    /// this is either false or an error.
    pub fn passes(&self, limit: Severity) -> Result<bool, Error> {
        if self.findings.iter().any(|finding| finding.severity.is_at_least(limit)) {
            return Ok(false);
        }
        match &self.source_error {
            Some(fault) => {
                Err(Error::new(Exit::Unknown, format!("the check is incomplete, since we {fault}")))
            }
            None => Ok(true),
        }
    }

    /// The ids of the rules that found an error, each once.
    pub fn error_ids(&self) -> Vec<&'static str> {
        let errors = self.findings.iter().filter(|finding| finding.severity == Severity::Error);
        let mut ids: Vec<_> = errors.map(|finding| finding.id).collect();
        ids.dedup();
        ids
    }

    /// Whether the state store still holds the specs that were checked.
    pub async fn is_current(&self, connection: &Connection) -> Result<bool, Error> {
        Ok(read::specs(connection).await?.specs() == self.specs)
    }

    /// A group whose next instance would get a Kubernetes before the target, and that version.
    pub async fn group_held_back(
        &self,
        connection: &Connection,
    ) -> Result<Option<(GroupName, Version)>, Error> {
        let mut versions = read::next_versions(connection).await?.into_iter();
        Ok(versions
            .find(|(_, next)| next.precedes(&self.to.kubernetes))
            .map(|(group, next)| (group.name, next)))
    }

    /// Whether kOps runs cluster-autoscaler as an add-on.
    pub fn has_cluster_autoscaler(&self) -> bool {
        self.specs.first().is_some_and(|cluster| cluster["clusterAutoscaler"]["enabled"] == true)
    }

    /// The report for a terminal.
    pub fn text(&self) -> String {
        render::text(self)
    }

    /// The report for a pull request.
    pub fn markdown(&self) -> String {
        render::markdown(self)
    }
}

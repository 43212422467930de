//! One attempt at validation: reads the cluster and checks its health.

use kops_health::Report;
use kops_model::{Fault, Skipped, spec::InstanceGroup};

use crate::Connection;

/// The result of one attempt.
#[derive(Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// The cluster is healthy, or has a failure. A failure counts even if some source could not be read.
    #[non_exhaustive]
    Known {
        /// What the checks found.
        report: Report,
        /// The groups that were checked.
        groups: Vec<InstanceGroup>,
        /// The errors of the sources that could not be read. A healthy cluster has none.
        errors: Vec<Fault>,
    },
    /// No failure was found, but a source that could have shown one was not read. The text says why.
    Unknown(String),
}

impl Verdict {
    /// Whether every source was read, and no check failed.
    pub fn is_healthy(&self) -> bool {
        match self {
            Self::Known { report, .. } => report.failures.is_empty(),
            Self::Unknown(_) => false,
        }
    }

    /// Whether a source could not be read.
    pub fn has_read_errors(&self) -> bool {
        match self {
            Self::Known { errors, .. } => !errors.is_empty(),
            Self::Unknown(_) => true,
        }
    }

    /// The verdict in a few words.
    pub fn summary(&self) -> String {
        match self {
            Self::Unknown(why) => why.clone(),
            Self::Known { report, .. } => match &report.failures[..] {
                [] => "healthy".into(),
                [only] => only.summary(),
                [first, more @ ..] => format!("{}, and {} more", first.summary(), more.len()),
            },
        }
    }
}

/// Validates the cluster once. `max_unready_nodes` workers may be unready or unjoined.
pub async fn validate_once(connection: &Connection, max_unready_nodes: usize) -> Verdict {
    let mut reading = match connection.read().await {
        Ok(reading) => reading,
        Err(fault) => return Verdict::Unknown(fault.to_string()),
    };
    let follow_up = connection.follow_up(&mut reading).await;
    let (snapshot, errors) = (reading.snapshot, reading.errors);
    let mut report = kops_health::check_with(&snapshot, &follow_up, max_unready_nodes);
    if let Some(address) = reading.placeholder {
        report.failures.push(kops_health::dns_failure(&snapshot.specs.cluster, address));
    }
    if report.failures.is_empty() && !errors.is_empty() {
        return Verdict::Unknown(errors.iter().map(Fault::to_string).collect::<Vec<_>>().join("\nand "));
    }
    report.skipped.extend(reading.skipped);
    report.skipped.extend(errors.iter().map(|fault| Skipped::new("a source that failed", fault)));
    report.sort();
    Verdict::Known { report, groups: snapshot.groups.into_iter().map(|group| group.spec).collect(), errors }
}

//! One attempt at validation: reads the cluster and checks its health.

use kops_health::Report;
use kops_model::{Contact, Fault, Skipped, spec::InstanceGroup};

use crate::{ClusterReading, Connection};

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

/// One attempt, with what it rests on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Validation {
    /// What was read. It is the input of [`Connection::diagnose`].
    pub reading: ClusterReading,
    /// What the checks found. Without a failure it proves health only if `reading` has no error.
    pub report: Report,
}

impl Validation {
    /// What the attempt comes to.
    pub fn verdict(&self) -> Verdict {
        let (mut report, errors) = (self.report.clone(), self.reading.errors.clone());
        if report.failures.is_empty() && !errors.is_empty() {
            return Verdict::Unknown(errors.iter().map(Fault::to_string).collect::<Vec<_>>().join("\nand "));
        }
        report.skipped.extend(errors.iter().map(|fault| Skipped::new("a source that failed", fault)));
        report.sort();
        let groups = self.reading.snapshot.groups.iter().map(|group| group.spec.clone()).collect();
        Verdict::Known { report, groups, errors }
    }
}

/// Validates the cluster once. `max_unready_nodes` workers may be unready or unjoined. Fails where
/// [`Connection::read`] does.
pub async fn validate(connection: &Connection, max_unready_nodes: usize) -> Result<Validation, Fault> {
    let keys = async { Ok(futures::join!(connection.ca_expiries(), connection.etcd_access())) };
    let (mut reading, (cas, _)) = futures::try_join!(connection.read(), keys)?;
    let mut follow_up = connection.follow_up(&mut reading).await;
    follow_up.etcd = connection.survey_etcd(&reading.snapshot).await;
    follow_up.ca_expiries = cas.by_keyset.clone();
    reading.skipped.extend(cas.skipped.clone());
    match connection.contact() {
        Some(Contact::Answered(expiry)) => follow_up.api_certificate_expiry = expiry,
        None if reading.snapshot.kube.is_some() => {
            reading
                .skipped
                .push(Skipped::new("expiry of the API's certificate", "it is not seen through a proxy"));
        }
        _ => {}
    }
    let mut report = kops_health::check_with(&reading.snapshot, &follow_up, max_unready_nodes);
    if let Some(address) = reading.placeholder {
        report.failures.push(kops_health::dns_failure(&reading.snapshot.specs.cluster, address));
    }
    report.skipped.extend(reading.skipped.iter().cloned());
    report.sort();
    Ok(Validation { reading, report })
}

/// The verdict of [`validate`].
pub async fn validate_once(connection: &Connection, max_unready_nodes: usize) -> Verdict {
    match validate(connection, max_unready_nodes).await {
        Ok(validation) => validation.verdict(),
        Err(fault) => Verdict::Unknown(fault.to_string()),
    }
}

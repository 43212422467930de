//! One check from start to end: reads the input, works out the versions, and runs the rules.

use std::path::PathBuf;

use kops_cli::{Error, Exit};
use kops_cluster::Connection;
use kops_model::{Skipped, version::Version};

use crate::{
    context::Upgrade,
    evaluate::evaluate,
    field::Field,
    files,
    input::Documents,
    live::LiveData,
    read,
    report::{Report, Versions},
    support::NEWEST_KOPS,
};

/// The first kOps minor whose changes the rules cover in full. Of earlier releases they cover only the
/// errors, and the changes of 1.6 and 1.7.
const FIRST_FULLY_COVERED_KOPS: u64 = 20;

/// The upgrade to check.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Check {
    /// The kOps to upgrade with.
    pub kops: Version,
    /// The Kubernetes to upgrade to, if it is not the spec's.
    pub kubernetes: Option<Version>,
    /// The kOps that last updated the cluster, in place of what the state store says.
    pub from_kops: Option<Version>,
    /// The ids of the rules whose findings are waived.
    pub ignored: Vec<String>,
    /// What follows the check.
    pub purpose: Purpose,
    /// Whether to leave the Kubernetes API alone. The rules that need it are then skipped.
    pub cloud_only: bool,
}

/// What follows a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Someone reads the report, and may upgrade in any way.
    Advice,
    /// `reconcile` updates and rolls the control plane, and then the rest. What that cures is no error.
    Reconcile,
}

impl Check {
    /// An upgrade with `kops`, to the Kubernetes that the spec names.
    pub fn new(kops: Version) -> Self {
        Self {
            kops,
            kubernetes: None,
            from_kops: None,
            ignored: Vec::new(),
            purpose: Purpose::Advice,
            cloud_only: false,
        }
    }

    /// Fails if the target is newer than the rules. Each check begins with this.
    pub fn require_known_releases(&self) -> Result<(), Error> {
        require_known_release("kOps", &self.kops)?;
        self.kubernetes.iter().try_for_each(|version| require_known_release("Kubernetes", version))
    }

    /// Checks the specs in these files and folders, offline. `name` picks one of several clusters.
    pub async fn of_files(&self, paths: &[PathBuf], name: Option<&str>) -> Result<Report, Error> {
        self.require_known_releases()?;
        let documents = Documents::parse(&files::read(paths).await?, name)?;
        let in_spec = self.kubernetes_in_spec(&documents)?;
        Ok(self.report(&documents, &LiveData::default(), in_spec))
    }

    /// Checks a live cluster. Fails without its specs. Any other source that is down is noted in the report.
    pub async fn of_cluster(&self, connection: &Connection) -> Result<Report, Error> {
        self.require_known_releases()?;
        let documents = read::specs(connection).await?;
        let in_spec = self.kubernetes_in_spec(&documents)?;
        let live = read::live_data(connection, &documents, self).await;
        Ok(self.report(&documents, &live, in_spec))
    }

    fn report(&self, documents: &Documents, live: &LiveData, in_spec: Version) -> Report {
        let mut skipped = Vec::new();
        let kubernetes = self.kubernetes.clone().unwrap_or(in_spec.clone());
        let to = Versions { kops: self.kops.clone(), kubernetes };
        let from = self.starting_versions(live, in_spec, &mut skipped);
        if from.kops.minor() + 1 < FIRST_FULLY_COVERED_KOPS {
            skipped.push(Skipped::new("kOps before 1.20", "only its errors and the main changes are known"));
        }
        if documents.groups.is_empty() {
            skipped.push(Skipped::new("instance groups", "the input has none"));
        }

        let upgrade = Upgrade { documents, live, from: &from, to: &to, purpose: self.purpose };
        let mut report = evaluate(&upgrade, &self.ignored);
        report.skipped.extend(skipped);
        report.skipped.sort();
        report
    }

    /// The version in `spec.kubernetesVersion`, or the target if the spec has none.
    fn kubernetes_in_spec(&self, documents: &Documents) -> Result<Version, Error> {
        let field = Field::new("", Some(&documents.cluster)).at("spec.kubernetesVersion");
        if !field.is_set() {
            let advice = if self.purpose == Purpose::Advice { "; pass --kubernetes" } else { "" };
            let missing = || cannot_check(format!("spec.kubernetesVersion is not set{advice}"));
            return self.kubernetes.clone().ok_or_else(missing);
        }
        let not_a_version = |problem| cannot_check(format!("spec.kubernetesVersion: {problem}"));
        let version = field.text().parse().map_err(not_a_version)?;
        require_known_release("Kubernetes", &version)?;
        Ok(version)
    }

    /// The versions that the upgrade starts from. If the kOps version has to be guessed, `skipped` says so.
    fn starting_versions(&self, live: &LiveData, in_spec: Version, skipped: &mut Vec<Skipped>) -> Versions {
        let last_applied = || live.completed_spec()["kubernetesVersion"].as_str()?.parse().ok();
        let kubernetes = live.oldest_api_server().cloned().or_else(last_applied).unwrap_or(in_spec);
        if let Some(kops) = self.from_kops.as_ref().or(live.last_kops.as_ref()) {
            return Versions { kops: kops.clone(), kubernetes };
        }
        // No kOps runs a Kubernetes minor above its own, so the real kOps is at least this new. Guessing the
        // oldest possible one may report a change that is already behind the cluster, but never hides one.
        let kops = Version::one(kubernetes.minor().min(self.kops.minor()));
        let advice = if self.purpose == Purpose::Advice { "; pass --from-kops" } else { "" };
        skipped.push(Skipped::new("last kOps version", format!("unknown, so {kops} is assumed{advice}")));
        Versions { kops, kubernetes }
    }
}

fn cannot_check(message: String) -> Error {
    Error::new(Exit::Unknown, message)
}

/// Refuses a release that the rules do not know. Such a release could break anything, so it must not pass.
fn require_known_release(product: &str, version: &Version) -> Result<(), Error> {
    match (version.major(), version.minor()) {
        (1, 0..=NEWEST_KOPS) => Ok(()),
        (0, _) => Err(cannot_check(format!("there is no {product} {version}"))),
        _ => Err(cannot_check(format!(
            "{product} {version} is newer than these rules, which end at 1.{NEWEST_KOPS}; upgrade kops-plugins"
        ))),
    }
}

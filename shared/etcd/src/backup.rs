//! etcd-manager's backups, and whether they are fresh.

use std::time::Duration;

use jiff::Timestamp;
use kops_model::duration::{show, since};
use serde::Serialize;

/// How often etcd-manager backs up, unless it is told otherwise.
pub const DEFAULT_INTERVAL: Duration = Duration::from_mins(15);

/// One folder of an etcd cluster's backup store. It may still be being written.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    /// The name of its folder. A restore takes this name.
    pub name: String,
    /// The time in its name.
    pub time: Timestamp,
    /// The version of etcd that made it. Absent until its meta file is written.
    pub etcd_version: Option<String>,
    /// The size of its snapshot.
    pub bytes: u64,
    /// Whether it has its meta file, and a snapshot in which no damage has been seen.
    pub complete: bool,
}

/// The time in the name of a backup's folder, such as `2026-08-14T07:00:05Z-000012`. `None` for any other name.
pub fn time_of(folder: &str) -> Option<Timestamp> {
    folder.rsplit_once('-')?.0.parse().ok()
}

/// What one etcd cluster's backup store holds.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Backups {
    /// The newest complete backup.
    pub newest: Option<Backup>,
    /// The etcd version that kOps has asked for.
    pub wanted_version: Option<String>,
    /// Whether a restore is waiting to be carried out.
    pub pending_restore: bool,
}

impl Backups {
    /// The etcd version that the members ran at the newest backup.
    pub fn running_version(&self) -> Option<&str> {
        self.newest.as_ref()?.etcd_version.as_deref()
    }

    /// Whether the members have yet to reach the version that was asked for.
    pub fn version_is_changing(&self) -> bool {
        self.running_version()
            .zip(self.wanted_version.as_deref())
            .is_some_and(|(running, wanted)| running != wanted)
    }

    /// Why the backups are stale, or `None` if the newest is no older than twice the `interval`.
    pub fn why_stale(&self, interval: Duration, now: Timestamp) -> Option<String> {
        let Some(newest) = &self.newest else { return Some("there is no complete backup".into()) };
        let age = since(newest.time, now);
        if age <= interval * 2 {
            return None;
        }
        Some(format!(
            "the newest backup is {} old, and one is due every {}",
            kops_model::duration::show_measured(age),
            show(interval)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backups_are_stale_after_twice_the_interval() {
        let name = "2026-08-14T07:00:00Z-000012";
        let time = time_of(name).unwrap();
        let newest = Some(Backup { name: name.into(), time, etcd_version: None, bytes: 1, complete: true });
        let backups = Backups { newest, ..Backups::default() };
        assert_eq!(backups.why_stale(DEFAULT_INTERVAL, time + Duration::from_mins(30)), None);
        assert!(backups.why_stale(DEFAULT_INTERVAL, time + Duration::from_mins(31)).is_some());
        assert!(Backups::default().why_stale(DEFAULT_INTERVAL, time).is_some());
        assert_eq!(time_of("control"), None);
    }
}

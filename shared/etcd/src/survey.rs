//! What etcd's members say when they are asked directly, and what follows from it.
//!
//! An API server passes `/readyz` as long as it can read. So only the members themselves show an alarm, and
//! where they cannot be asked, only Leases that are no longer renewed do.

use std::{collections::BTreeSet, time::Duration};

use kops_model::{GroupName, NodeName, Skipped, duration, size, snapshot::Snapshot};

use crate::{
    member_health::{self, MANAGER_PREFIX},
    member_status::{Alarm, MemberStatus, NOSPACE},
};

/// From this share of its quota on, a database gets a warning.
const NEARLY_FULL_PERCENT: u64 = 80;
/// etcd itself refuses writes on a member that has this many entries left to apply.
pub const MAX_LAG: u64 = 5000;

const DEFRAG: &str = "see `kubectl kops-etcd-manager defrag`";

/// One member of one etcd cluster.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Member {
    /// The name of its etcd cluster, such as `main`.
    pub etcd: String,
    /// The instance group that it runs in.
    pub group: GroupName,
    /// The Node that it runs on.
    pub node: NodeName,
    /// The name of its etcd-manager pod.
    pub pod: String,
    /// What it said.
    pub answer: Answer,
}

/// The result of asking a member.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// It has not been asked, or the way to it failed. That says nothing about the member.
    Unknown,
    /// Its node says that nothing listens on its port.
    NotListening,
    /// It answered.
    Status(MemberStatus),
}

impl Member {
    /// The members that are worth asking: those whose node and pods the API shows to be up.
    pub fn all_in(snapshot: &Snapshot) -> Vec<Self> {
        let mut members = Vec::new();
        for group in member_health::groups(snapshot) {
            let is_up = |instance: &_| member_health::why_down(snapshot, group, instance).is_none();
            for node in group.instances.iter().filter(|it| is_up(it)).filter_map(|it| it.node_name()) {
                for etcd in member_health::clusters_of(snapshot, group) {
                    let pod = member_health::static_pod(snapshot, node, &format!("{MANAGER_PREFIX}{etcd}"));
                    members.extend(pod.map(|pod| Self {
                        etcd: etcd.to_owned(),
                        group: group.name().clone(),
                        node: node.clone(),
                        pod: pod.name.clone(),
                        answer: Answer::Unknown,
                    }));
                }
            }
        }
        members
    }

    /// Its status, if it answered.
    pub fn status(&self) -> Option<&MemberStatus> {
        if let Answer::Status(status) = &self.answer { Some(status) } else { None }
    }

    /// Why it does not serve, if its answer shows that.
    pub fn why_down(&self) -> Option<&'static str> {
        match &self.answer {
            Answer::NotListening => Some("nothing listens on its port"),
            Answer::Status(status) if status.leader_id.is_none() => Some("it has no leader"),
            Answer::Status(_) | Answer::Unknown => None,
        }
    }
}

/// What was found out about all etcd clusters.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Survey {
    /// The members that were worth asking.
    pub members: Vec<Member>,
    /// Set if the control plane's Leases show that `main` has stored no write for this long.
    pub no_write_for: Option<Duration>,
    /// What could not be asked, and why.
    pub skipped: Vec<Skipped>,
}

/// Something that is wrong with a whole etcd cluster, or will be soon.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The name of the etcd cluster.
    pub etcd: String,
    /// What is wrong, and what to do.
    pub message: String,
}

impl Survey {
    /// The members of one etcd cluster that answered.
    pub fn statuses<'a>(&'a self, etcd: &'a str) -> impl Iterator<Item = (&'a Member, &'a MemberStatus)> {
        let members = self.members.iter().filter(move |member| member.etcd == etcd);
        members.filter_map(|member| Some((member, member.status()?)))
    }

    /// The member of `etcd` in `group`, if it was worth asking.
    pub fn member(&self, etcd: &str, group: &GroupName) -> Option<&Member> {
        self.members.iter().find(|member| member.etcd == etcd && member.group == *group)
    }

    /// The member that says that it leads `etcd`, unless another says so too.
    pub fn leader<'a>(&'a self, etcd: &'a str) -> Option<&'a Member> {
        let mut leaders = self.statuses(etcd).filter(|(_, status)| status.is_leader());
        match (leaders.next(), leaders.next()) {
            (Some((leader, _)), None) => Some(leader),
            _ => None,
        }
    }

    /// The alarms that any member of `etcd` reports.
    pub fn alarms<'a>(&'a self, etcd: &'a str) -> BTreeSet<&'a Alarm> {
        self.statuses(etcd).flat_map(|(_, status)| &status.alarms).collect()
    }

    /// How many committed entries `member` has yet to apply. The members answer at slightly different
    /// moments, so a few are normal.
    pub fn lag(&self, member: &Member) -> Option<u64> {
        let committed = self.statuses(&member.etcd).map(|(_, status)| status.committed_index).max()?;
        Some(committed.saturating_sub(member.status()?.applied_index))
    }

    fn clusters(&self) -> BTreeSet<&str> {
        self.members.iter().map(|member| member.etcd.as_str()).collect()
    }

    /// The etcd clusters that refuse writes.
    pub fn refusing_writes(&self) -> Vec<Finding> {
        let mut found = Vec::new();
        for etcd in self.clusters() {
            let names: BTreeSet<_> = self.alarms(etcd).iter().map(|alarm| alarm.name.as_str()).collect();
            found.extend(names.into_iter().map(|name| {
                let message = match name {
                    NOSPACE => {
                        format!("etcd {etcd} is full, and refuses every write (alarm {name}); {DEFRAG}")
                    }
                    _ => {
                        format!("etcd {etcd} has the alarm {name}, and refuses writes; it may need a restore")
                    }
                };
                Finding { etcd: etcd.to_owned(), message }
            }));
        }
        found.extend(self.no_write_for.map(|time| Finding {
            etcd: "main".into(),
            message: format!(
                "etcd main has stored no write for {}, as the control plane's Leases show; it may be full (alarm {NOSPACE}); {DEFRAG}",
                duration::show(time)
            ),
        }));
        found
    }

    /// Databases that are near their quota, and members that are far behind.
    pub fn warnings(&self) -> Vec<Finding> {
        let mut found = Vec::new();
        for etcd in self.clusters() {
            let mut warn = |message| found.push(Finding { etcd: etcd.to_owned(), message });
            let fullest =
                self.statuses(etcd).filter_map(|(_, it)| Some((it.percent_of_quota()?, it.db_bytes))).max();
            if let Some((percent @ NEARLY_FULL_PERCENT.., bytes)) = fullest
                && self.alarms(etcd).is_empty()
            {
                warn(format!(
                    "etcd {etcd} has {}, which is {percent}% of its quota; {DEFRAG}",
                    size::show(bytes)
                ));
            }
            for (member, _) in self.statuses(etcd) {
                if let Some(lag @ MAX_LAG..) = self.lag(member) {
                    warn(format!("the member of etcd {etcd} on {} is {lag} entries behind", member.node));
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use kops_model::fixture::Example;

    use super::*;

    /// A survey of `main` in which all is well, until `change` edits the status of its last member.
    fn survey(change: impl FnOnce(&mut MemberStatus)) -> Survey {
        let mut members = Member::all_in(&Example::default().control_plane(3).snapshot());
        members.retain(|member| member.etcd == "main");
        let status = |id| MemberStatus {
            id,
            leader_id: Some(2),
            committed_index: 9000,
            applied_index: 8990,
            db_bytes: 79,
            quota_bytes: Some(100),
            ..MemberStatus::default()
        };
        let mut statuses = [1, 2, 3].map(status);
        change(&mut statuses[2]);
        members.iter_mut().zip(statuses).for_each(|(member, status)| member.answer = Answer::Status(status));
        Survey { members, ..Survey::default() }
    }

    fn messages(findings: Vec<Finding>) -> String {
        findings.into_iter().map(|finding| finding.message).collect::<Vec<_>>().join("\n")
    }

    #[test]
    fn a_sound_cluster_has_a_leader_and_no_finding() {
        let sound = survey(|_| {});
        assert_eq!(sound.leader("main").unwrap().node.as_str(), "cp1-0");
        assert_eq!((sound.refusing_writes(), sound.warnings()), (vec![], vec![]));
    }

    #[test]
    fn one_member_is_enough_for_a_finding() {
        let full = survey(|it| _ = it.alarms.insert(Alarm { name: NOSPACE.into(), member_id: 3 }));
        assert!(messages(full.refusing_writes()).starts_with("etcd main is full"));
        assert!(messages(survey(|it| it.db_bytes = 80).warnings()).contains("80% of its quota"));
        assert!(
            messages(survey(|it| it.applied_index = 4000).warnings())
                .ends_with("cp2-0 is 5000 entries behind")
        );
        assert_eq!(survey(|it| it.leader_id = None).members[2].why_down(), Some("it has no leader"));
    }
}

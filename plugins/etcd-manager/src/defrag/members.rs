//! Whether an etcd cluster can spare a member for a defragmentation, and which goes next.

use kops_cli::{Error, Exit};
use kops_etcd::{
    member_health,
    member_status::{MemberStatus, NOSPACE},
    survey::{MAX_LAG, Member, Survey},
};
use kops_model::{GroupName, size, snapshot::Snapshot, spec::EtcdCluster};

/// With a larger share of its quota, a database would raise the alarm again at once.
const MAX_PERCENT_TO_CLEAR: u64 = 95;

/// The members of `etcd` in the order of their turns, the leader last. Fails unless every one serves.
pub(super) fn in_order<'a>(
    etcd: &EtcdCluster,
    snapshot: &Snapshot,
    survey: &'a Survey,
) -> Result<Vec<(&'a Member, &'a MemberStatus)>, Error> {
    let mut members = Vec::new();
    for spec in &etcd.etcd_members {
        let refuse = |why: &str| {
            Error::new(Exit::No, format!("member {} of etcd {} is not serving: {why}", spec.name, etcd.name))
        };
        let Some(member) = survey.member(&etcd.name, &spec.instance_group) else {
            return Err(refuse(&why_not_asked(snapshot, &spec.instance_group)));
        };
        if let Some(why) = member.why_down() {
            return Err(refuse(why));
        }
        let Some(status) = member.status() else {
            let reason = survey.skipped.last().map_or("", |skipped| &skipped.reason);
            return Err(Error::new(
                Exit::Unknown,
                format!("defrag must reach every member, and we {reason}"),
            ));
        };
        if let Some(lag @ MAX_LAG..) = survey.lag(member) {
            return Err(refuse(&format!("it is {lag} entries behind")));
        }
        members.push((member, status));
    }
    if let Some(alarm) = survey.alarms(&etcd.name).into_iter().find(|alarm| alarm.name != NOSPACE) {
        let message =
            format!("etcd {} has the alarm {}, which a defragmentation does not mend", etcd.name, alarm.name);
        return Err(Error::new(Exit::No, message));
    }
    members.sort_by_key(|(member, status)| (status.is_leader(), &member.group));
    Ok(members)
}

fn why_not_asked(snapshot: &Snapshot, group: &GroupName) -> String {
    let down = snapshot.group(group).and_then(|group| member_health::why_group_down(snapshot, group));
    down.unwrap_or(member_health::Down::NoInstance).to_string()
}

/// Fails unless each member has room for writes.
pub(super) fn require_room(members: &[(&Member, &MemberStatus)]) -> Result<(), Error> {
    let is_full = |status: &MemberStatus| {
        status.percent_of_quota().is_none_or(|percent| percent >= MAX_PERCENT_TO_CLEAR)
    };
    let Some((member, status)) = members.iter().find(|(_, status)| is_full(status)) else { return Ok(()) };
    let quota = status.quota_bytes.map_or("unknown".into(), size::show);
    Err(Error::new(
        Exit::No,
        format!(
            "the alarm of etcd {} stays: its member on {} still has {}, and its quota is {quota}. Delete objects that \
             you do not need, and run this again",
            member.etcd,
            member.node,
            size::show(status.db_bytes)
        ),
    ))
}

#[cfg(test)]
mod tests {
    use kops_etcd::survey::Answer;
    use kops_model::fixture::Example;

    use super::*;

    /// The error for three sound members, after `change` has edited the last one's status.
    fn refusal(change: impl FnOnce(&mut MemberStatus)) -> Option<String> {
        let (snapshot, mut survey) = (Example::default().control_plane(3).snapshot(), Survey::default());
        let mut sound = MemberStatus::default();
        (sound.leader_id, sound.committed_index, sound.applied_index) = (Some(1), 9000, 9000);
        (sound.db_bytes, sound.quota_bytes) = (94, Some(100));
        let mut statuses = [sound.clone(), sound.clone(), sound];
        change(&mut statuses[2]);
        survey.members = Member::all_in(&snapshot);
        survey.members.iter_mut().zip(statuses).for_each(|(member, it)| member.answer = Answer::Status(it));
        let members = in_order(&snapshot.specs.cluster.spec.etcd_clusters[0], &snapshot, &survey);
        members.and_then(|members| require_room(&members)).err().map(|error| error.message)
    }

    #[test]
    fn no_turn_begins_unless_every_member_serves() {
        assert_eq!(refusal(|_| {}), None);
        assert!(refusal(|it| it.leader_id = None).unwrap().ends_with("it has no leader"));
        assert!(refusal(|it| it.applied_index = 0).unwrap().ends_with("9000 entries behind"));
    }

    #[test]
    fn the_alarm_stays_unless_every_member_has_room() {
        assert!(refusal(|it| it.db_bytes = 95).unwrap().starts_with("the alarm of etcd main stays"));
        assert!(refusal(|it| it.quota_bytes = None).unwrap().contains("its quota is unknown"));
    }
}

//! What one etcd member says of itself, through etcd's JSON gateway and its metrics.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer, de::Error};

/// The alarm that etcd raises when a member's database reaches its quota. Writes then fail on every member.
pub const NOSPACE: &str = "NOSPACE";

/// The port on which the members of this etcd cluster serve clients. kOps allows only these four clusters.
pub fn client_port(etcd: &str) -> Option<u16> {
    match etcd {
        "main" => Some(4001),
        "events" => Some(4002),
        "cilium" => Some(4003),
        "leases" => Some(4004),
        _ => None,
    }
}

/// The keyset of the CA that this etcd cluster trusts for its clients.
pub fn client_ca(etcd: &str) -> &'static str {
    if etcd == "cilium" { "etcd-clients-ca-cilium" } else { "etcd-clients-ca" }
}

/// An alarm. It stays until someone clears it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Alarm {
    /// Such as [`NOSPACE`].
    pub name: String,
    /// The member that raised it.
    pub member_id: u64,
}

/// A member's answer to `etcdctl endpoint status`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    /// etcd's own id for it.
    pub id: u64,
    /// The id of its leader, if it has one.
    pub leader_id: Option<u64>,
    /// The latest revision that it has.
    pub revision: u64,
    /// The last raft entry that it knows to be committed.
    pub committed_index: u64,
    /// The last raft entry that it has applied.
    pub applied_index: u64,
    /// The size of its database file, which is what the quota limits.
    pub db_bytes: u64,
    /// How much of that a defragmentation would leave.
    pub db_bytes_in_use: u64,
    /// Absent if its metrics do not show it.
    pub quota_bytes: Option<u64>,
    /// The alarms of its whole cluster.
    pub alarms: BTreeSet<Alarm>,
}

/// Protobuf JSON writes a 64-bit number as a string, and leaves out a zero.
fn number<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    String::deserialize(from)?.parse().map_err(D::Error::custom)
}

#[derive(Deserialize)]
struct Header {
    #[serde(deserialize_with = "number")]
    member_id: u64,
    #[serde(default, deserialize_with = "number")]
    revision: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StatusResponse {
    header: Header,
    #[serde(default, deserialize_with = "number")]
    leader: u64,
    #[serde(default, deserialize_with = "number")]
    raft_index: u64,
    #[serde(default, deserialize_with = "number")]
    raft_applied_index: u64,
    #[serde(deserialize_with = "number")]
    db_size: u64,
    #[serde(default, deserialize_with = "number")]
    db_size_in_use: u64,
    #[serde(default)]
    errors: Vec<String>,
}

/// A status lists each alarm among its errors, as `memberID:123 alarm:NOSPACE`.
fn alarm_in(error: &str) -> Option<Alarm> {
    let field = |name| error.split_whitespace().find_map(|word| word.strip_prefix(name));
    let member_id = field("memberID:").and_then(|id| id.parse().ok()).unwrap_or(0);
    Some(Alarm { name: field("alarm:")?.to_owned(), member_id })
}

fn quota_in(metrics: &str) -> Option<u64> {
    let value = metrics.lines().find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "))?;
    value.trim().parse::<f64>().ok().filter(|bytes| *bytes > 0.0).map(|bytes| bytes as u64)
}

impl MemberStatus {
    /// Reads the answers to `/v3/maintenance/status` and `/metrics`.
    pub fn parse(status: &[u8], metrics: &[u8]) -> Result<Self, serde_json::Error> {
        let status: StatusResponse = serde_json::from_slice(status)?;
        Ok(Self {
            id: status.header.member_id,
            leader_id: Some(status.leader).filter(|id| *id != 0),
            revision: status.header.revision,
            committed_index: status.raft_index,
            applied_index: status.raft_applied_index,
            db_bytes: status.db_size,
            db_bytes_in_use: status.db_size_in_use,
            quota_bytes: quota_in(&String::from_utf8_lossy(metrics)),
            alarms: status.errors.iter().filter_map(|error| alarm_in(error)).collect(),
        })
    }

    /// Whether it leads its cluster.
    pub fn is_leader(&self) -> bool {
        self.leader_id == Some(self.id)
    }

    /// The size of its database, in percent of its quota.
    pub fn percent_of_quota(&self) -> Option<u64> {
        self.db_bytes.saturating_mul(100).checked_div(self.quota_bytes?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_without_a_leader_and_with_an_alarm_is_read() {
        let status = br#"{"header":{"member_id":"18446744073709551615","revision":"7"},"dbSize":"1073741824",
            "errors":["etcdserver: no leader","memberID:12 alarm:NOSPACE "]}"#;
        let metrics = b"# TYPE etcd_server_quota_backend_bytes gauge\netcd_server_quota_backend_bytes 2.147483648e+09\n";
        let status = MemberStatus::parse(status, metrics).unwrap();
        assert_eq!((status.id, status.leader_id, status.percent_of_quota()), (u64::MAX, None, Some(50)));
        assert_eq!(Vec::from_iter(status.alarms), [Alarm { name: NOSPACE.into(), member_id: 12 }]);
        assert!(MemberStatus::parse(b"{}", b"").is_err());
    }
}

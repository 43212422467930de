//! The names that kOps gives things on GCE, and the one that we give the instance of a surge.

use kops_model::{GroupName, InstanceId};
use ring::digest::{SHA256, digest};

const MAX_LENGTH: usize = 63;

/// What follows the last `/` of a resource's URL.
pub(super) fn last_segment(url: &str) -> &str {
    url.rsplit('/').next().unwrap_or(url)
}

/// A cluster's name as labels and other names have it. Two clusters can share it.
pub(super) fn dashed(cluster: &str) -> String {
    cluster.replace('.', "-")
}

/// The managed instance group of `group` in `zone`.
pub(super) fn managed_group(cluster: &str, group: &GroupName, zone: &str) -> String {
    let letter = zone.rsplit('-').next().unwrap_or(zone);
    shorten(dashed(&format!("{letter}-{group}-{cluster}")), MAX_LENGTH)
}

/// The network that kOps makes for a cluster whose spec names none.
pub(super) fn network(cluster: &str) -> String {
    shorten(dashed(cluster), MAX_LENGTH)
}

/// A name that is too long ends in 30 bits of its FNV-1a hash.
fn shorten(name: String, length: usize) -> String {
    if name.len() <= length {
        return name;
    }
    let hash =
        name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    let digits = (0..6).filter_map(|index| char::from_digit((hash >> (27 - 5 * index)) & 31, 32));
    name.chars().take(length - 7).chain(['-']).chain(digits).collect()
}

/// The instance that a surge adds for the instance `old`. The name is all that marks a surge in the cloud:
/// any later run can work it out, and GCE refuses to create it twice.
pub(super) fn surge(base_name: &str, old: &str) -> String {
    let hash: String =
        digest(&SHA256, old.as_bytes()).as_ref()[..5].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}-{hash}", String::from_iter(base_name.chars().take(MAX_LENGTH - 11)))
}

/// One life of an instance. A recreated instance keeps its name and gets a new number.
pub(super) fn instance_id(name: &str, number: &str) -> InstanceId {
    format!("{name}@{number}").into()
}

/// The name in an [`instance_id`]. A bare name is returned as it is.
pub(super) fn name_in(id: &InstanceId) -> &str {
    id.as_str().split('@').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_are_shortened_as_kops_does() {
        let long = "minimal-gce-with-a-very-very-very-very-very-long-name.example.com";
        for (cluster, group, zone, name) in [
            ("ha-gce.example.com", "nodes", "us-test1-b", "b-nodes-ha-gce-example-com"),
            (long, "nodes", "us-test1-a", "a-nodes-minimal-gce-with-a-very-very-very-very-very-long-qk78uj"),
            (
                long,
                "master-us-test1-a",
                "us-test1-a",
                "a-master-us-test1-a-minimal-gce-with-a-very-very-very-ve-j0fh8f",
            ),
        ] {
            assert_eq!(managed_group(cluster, &group.into(), zone), name);
        }
        assert_eq!(
            shorten("master-us-test1-a-ha-gce-example-com".into(), 32),
            "master-us-test1-a-ha-gce--ke5ah6"
        );
    }

    /// A later release must find the surges that this one began.
    #[test]
    fn the_name_of_a_surge_is_fixed_and_fits() {
        assert_eq!(surge("nodes", "abc"), "nodes-ba7816bf8f");
        assert_eq!(surge(&"n".repeat(58), "abc").len(), MAX_LENGTH);
    }
}

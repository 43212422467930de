//! Finds the edits of a Cluster that `kops update cluster` has yet to apply.
//!
//! Each update stores the Cluster with its defaults filled in. That copy has the user's values and
//! `metadata.generation`, which an edit raises. Neither sign is enough alone: a removed field looks like a
//! default, and `kops replace` can set the generation back.

use std::collections::BTreeSet;

use serde_json::Value;

use super::details::text;
use crate::scheduling::parse_quantity;

/// A roll reads this field from the spec itself, so it needs no update.
const NEEDS_NO_UPDATE: &str = "rollingUpdate";

/// How a stored Cluster differs from the one that was last applied.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnappliedEdits {
    /// Paths below `spec`, such as `kubelet.maxPods`. Values are left out, since some are secrets. It is
    /// empty if only the generation shows the edit.
    pub fields: BTreeSet<String>,
}

impl UnappliedEdits {
    /// Compares the `stored` Cluster with the `applied` one. `None` if nothing shows an edit.
    pub fn find(stored: &Value, applied: &Value) -> Option<Self> {
        let mut found = Differences::default();
        for (name, value) in stored["spec"].as_object()? {
            if name != NEEDS_NO_UPDATE {
                found.compare(name, value, &applied["spec"][name]);
            }
        }
        let [generation, applied_generation] =
            [stored, applied].map(|it| it["metadata"]["generation"].as_u64().unwrap_or_default());
        let mut fields = found.changed;
        // kOps drops obsolete fields from its copy, so a missing one is no sign by itself.
        if generation != applied_generation {
            fields.append(&mut found.added);
        }
        let explains_generation = stored["spec"][NEEDS_NO_UPDATE] != applied["spec"][NEEDS_NO_UPDATE];
        let was_edited = generation > applied_generation && !explains_generation;
        (was_edited || !fields.is_empty()).then_some(Self { fields })
    }
}

#[derive(Default)]
struct Differences {
    /// Fields that both have, with different values.
    changed: BTreeSet<String>,
    /// Fields that only the stored Cluster has, and lists in which only it has some entry.
    added: BTreeSet<String>,
}

impl Differences {
    fn compare(&mut self, path: &str, stored: &Value, applied: &Value) {
        match stored {
            Value::Object(fields) => {
                for (name, value) in fields {
                    self.compare(&format!("{path}.{name}"), value, &applied[name]);
                }
            }
            Value::Array(entries) => {
                let applied = applied.as_array().map_or(&[][..], Vec::as_slice);
                for entry in entries {
                    let name = &entry["name"];
                    let mut namesakes = applied.iter().filter(|it| !name.is_null() && it["name"] == *name);
                    if let (Some(namesake), None) = (namesakes.next(), namesakes.next()) {
                        self.compare(&format!("{path}[{}]", text(name)), entry, namesake);
                    } else if !applied.iter().any(|other| has_all_of(other, entry)) {
                        self.added.insert(path.to_owned());
                    }
                }
            }
            _ if text(stored).is_empty() => {}
            _ if applied.is_null() => _ = self.added.insert(path.to_owned()),
            _ if !means_the_same(&text(stored), &text(applied)) => _ = self.changed.insert(path.to_owned()),
            _ => {}
        }
    }
}

fn has_all_of(applied: &Value, stored: &Value) -> bool {
    let mut found = Differences::default();
    found.compare("", stored, applied);
    found.changed.is_empty() && found.added.is_empty()
}

/// kOps takes the `v` off a version, and writes a quantity or a duration in its own way.
fn means_the_same(stored: &str, applied: &str) -> bool {
    let is_same_amount = parse_quantity(stored).is_some_and(|amount| Some(amount) == parse_quantity(applied));
    let duration = |text: &str| text.parse::<jiff::SignedDuration>().ok();
    stored.trim().trim_start_matches('v') == applied.trim().trim_start_matches('v')
        || is_same_amount
        || duration(stored).is_some_and(|length| Some(length) == duration(applied))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The fields that are named, if an edit is found. The applied Cluster has generation 2.
    fn edits(generation: u64, spec: Value) -> Option<String> {
        let applied = json!({"metadata": {"generation": 2}, "spec": {
            "kubernetesVersion": "1.34.1", "sshAccess": ["a", "b"],
            "kubelet": {"maxPods": 110, "qps": "3140m", "period": "1m0s", "logLevel": 2},
            "etcdClusters": [{"name": "main", "version": "3.5.21", "backups": {}}],
        }});
        let stored = json!({"metadata": {"generation": generation}, "spec": spec});
        UnappliedEdits::find(&stored, &applied).map(|found| Vec::from_iter(found.fields).join(" "))
    }

    #[test]
    fn what_kops_fills_in_or_rewrites_is_no_edit() {
        let spec = json!({
            "kubernetesVersion": "v1.34.1", "sshAccess": ["b"], "etcdClusters": [{"name": "main"}],
            "kubelet": {"qps": "3.14", "period": "60s", "logLevel": ""},
        });
        assert_eq!(edits(2, spec.clone()), None);
        assert_eq!(edits(0, spec), None, "`kops replace` with the same spec drops the generation");
        assert_eq!(edits(2, json!({"containerRuntime": "containerd"})), None);
        assert_eq!(edits(3, json!({"rollingUpdate": {"maxSurge": 2}})), None);
    }

    #[test]
    fn a_changed_an_added_and_a_removed_field_are_edits() {
        assert_eq!(edits(2, json!({"kubernetesVersion": "1.35.0"})).unwrap(), "kubernetesVersion");
        let etcd = json!({"etcdClusters": [{"name": "main", "version": "3.6.5"}]});
        assert_eq!(edits(2, etcd).unwrap(), "etcdClusters[main].version");
        let added = json!({"sshAccess": ["c"], "kubelet": {"cpuManagerPolicy": "static"}});
        assert_eq!(edits(1, added).unwrap(), "kubelet.cpuManagerPolicy sshAccess");
        assert_eq!(edits(3, json!({})).unwrap(), "");
    }
}

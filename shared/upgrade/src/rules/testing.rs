//! Builds small upgrades for the rules' tests.

use kops_model::{fixture, node::Node, version::Version, yaml};
use serde_json::{Value, json};

use crate::{
    check::Purpose,
    context::Upgrade,
    input::Documents,
    live::{LiveData, LiveWorkload, Need},
    report::{Finding, Versions},
    rule::{Rule, When},
};

/// A cluster and an upgrade to run a rule on.
///
/// By default kOps goes from the minor before the rule's release to that release, and Kubernetes goes
/// through the same minors as kOps.
#[derive(Clone)]
pub(super) struct Case {
    documents: Documents,
    pub(super) live: LiveData,
    kops: Option<(u64, u64)>,
    kubernetes: Option<(u64, u64)>,
    purpose: Purpose,
}

/// One YAML document as a value.
pub(super) fn value(text: &str) -> Value {
    yaml::documents(text.as_bytes()).unwrap().remove(0)
}

/// A cluster `a.example.com` with this `spec`, on AWS unless the spec says otherwise.
pub(super) fn case(spec: &str) -> Case {
    let mut spec = value(spec);
    spec.as_object_mut().unwrap().entry("cloudProvider").or_insert("aws".into());
    let cluster =
        json!({"apiVersion": "kops.k8s.io/v1alpha2", "metadata": {"name": "a.example.com"}, "spec": spec});
    Case {
        documents: Documents { cluster, groups: Vec::new() },
        live: LiveData::default(),
        kops: None,
        kubernetes: None,
        purpose: Purpose::Advice,
    }
}

impl Case {
    /// Adds a group with this `spec`, a worker group unless the spec says otherwise.
    pub(super) fn group(mut self, spec: &str) -> Self {
        let mut spec = value(spec);
        spec.as_object_mut().unwrap().entry("role").or_insert("Node".into());
        let name = format!("g{}", self.documents.groups.len());
        self.documents
            .groups
            .push(json!({"apiVersion": "kops.k8s.io/v1alpha2", "metadata": {"name": name}, "spec": spec}));
        self
    }

    /// Renames the group that was added last.
    pub(super) fn rename_group(mut self, name: &str) -> Self {
        self.documents.groups.last_mut().unwrap()["metadata"]["name"] = name.into();
        self
    }

    /// Changes the Cluster object outside its spec.
    pub(super) fn edit(mut self, change: impl FnOnce(&mut Value)) -> Self {
        change(&mut self.documents.cluster);
        self
    }

    /// Sets the kOps minors before and after the upgrade.
    pub(super) fn kops(self, from: u64, to: u64) -> Self {
        Self { kops: Some((from, to)), ..self }
    }

    /// Sets the Kubernetes minors before and after the upgrade.
    pub(super) fn kubernetes(self, from: u64, to: u64) -> Self {
        Self { kubernetes: Some((from, to)), ..self }
    }

    /// Makes it the check that `reconcile` begins with.
    pub(super) fn for_reconcile(self) -> Self {
        Self { purpose: Purpose::Reconcile, ..self }
    }

    /// What the rule with this id finds.
    pub(super) fn findings(&self, id: &str) -> Vec<Finding> {
        let rule = super::all().find(|rule| rule.id == id).unwrap_or_else(|| panic!("no rule {id}"));
        let release = if rule.when == When::Always { 34 } else { rule.release };
        let kops = self.kops.unwrap_or((release - 1, release));
        let kubernetes = self.kubernetes.unwrap_or(kops);
        let versions =
            |kops, kubernetes| Versions { kops: Version::one(kops), kubernetes: Version::one(kubernetes) };
        let (from, to) = (versions(kops.0, kubernetes.0), versions(kops.1, kubernetes.1));
        let (documents, live, purpose) = (&self.documents, &self.live, self.purpose);
        rule.findings(&Upgrade { documents, live, from: &from, to: &to, purpose })
    }
}

/// Each entry of `cases` is a rule id, a case in which that rule must fire, and a near miss in which it must
/// run and find nothing. Every rule in `rules` needs at least one entry.
#[track_caller]
pub(super) fn assert_rules_fire_and_miss(
    rules: &[Rule],
    cases: impl IntoIterator<Item = (&'static str, Case, Case)>,
) {
    let mut untested: Vec<_> = rules.iter().map(|rule| rule.id).collect();
    for (id, firing, near_miss) in cases {
        assert!(firing.findings(id).iter().any(|finding| !finding.unknown), "{id} does not fire");
        assert_eq!(near_miss.findings(id), [], "{id} fires on its near miss");
        let needs = rules.iter().find(|rule| rule.id == id).map_or(&[][..], |rule| rule.needs);
        assert!(needs.iter().all(|need| near_miss.live.was_read(*need)), "{id} is skipped in its near miss");
        untested.retain(|other| *other != id);
    }
    assert_eq!(untested, [""; 0], "these rules have no case");
}

/// What a live cluster adds to a case.
impl Case {
    /// Marks `need` as read, with these objects for it.
    pub(super) fn with_live(mut self, need: Need, objects: &[&str]) -> Self {
        self.live.record_objects(need, Ok(objects.iter().map(|text| value(text)).collect()));
        self
    }

    /// Adds a Node to the group that was added last.
    pub(super) fn node(mut self, edit: impl FnOnce(&mut Node)) -> Self {
        let group = self.documents.groups.last().unwrap();
        let role = group["spec"]["role"].as_str().unwrap().parse().unwrap();
        let name = format!("n{}", self.live.nodes.len());
        let mut node = fixture::node(&name, group["metadata"]["name"].as_str().unwrap(), role);
        edit(&mut node);
        self.live.nodes.push(node.into());
        self.with_live(Need::Nodes, &[])
    }

    /// Adds a Deployment with this `metadata` and this pod template.
    pub(super) fn workload(mut self, metadata: &str, template: &str) -> Self {
        let object = json!({"metadata": value(metadata), "spec": {"template": value(template)}});
        self.live.workloads.push(LiveWorkload::parse("Deployment", &object));
        self.with_live(Need::Workloads, &[])
    }
}

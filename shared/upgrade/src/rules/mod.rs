//! The tables of rules, one file for each topic. The parent module says how to add a rule.
//!
//! Each file's tests hold, for every rule, a case in which it fires and a near miss in which it does not.

mod addon_conflicts;
mod addons;
mod api;
mod aws;
mod clouds;
mod cni;
mod component_fields;
mod components;
mod feature_gates;
mod groups;
mod ipv6;
mod live_objects;
mod machines;
mod networking;
mod pins;
mod ranges;
mod removals;
mod runtime;
mod skew;
mod stores;
mod subnets;
mod systems;
#[cfg(test)]
mod testing;
mod versions;

pub(super) use self::aws::{image_names, outdated_balancers};
use super::rule::Rule;

/// The tables, each with the heading of its section in `docs/upgrade-rules.md`.
pub(crate) const TABLES: &[(&str, &[Rule])] = &[
    ("Versions", versions::RULES),
    ("API access and DNS", api::RULES),
    ("Network plugins", networking::RULES),
    ("Calico and Cilium", cni::RULES),
    ("Address ranges", ranges::RULES),
    ("Subnets", subnets::RULES),
    ("IPv6", ipv6::RULES),
    ("Kubernetes components and etcd", components::RULES),
    ("Feature gates", feature_gates::RULES),
    ("Flags, admission plugins and APIs that Kubernetes removes", removals::RULES),
    ("Component settings that kOps refuses", component_fields::RULES),
    ("Pinned versions", pins::RULES),
    ("Container runtime", runtime::RULES),
    ("Machines", machines::RULES),
    ("Instance groups", groups::RULES),
    ("Add-ons", addons::RULES),
    ("Add-on settings that kOps refuses", addon_conflicts::RULES),
    ("Clouds", clouds::RULES),
    ("Stores", stores::RULES),
    ("Version skew", skew::RULES),
    ("Operating systems and image volumes", systems::RULES),
    ("Live objects", live_objects::RULES),
];

pub(crate) fn all() -> impl Iterator<Item = &'static Rule> {
    TABLES.iter().flat_map(|(_, rules)| *rules)
}

/// Whether a rule judges the pair of versions, so that following the path is its whole remedy.
pub(crate) fn is_about_the_path(rule: &Rule) -> bool {
    versions::RULES.iter().any(|other| other.id == rule.id)
}

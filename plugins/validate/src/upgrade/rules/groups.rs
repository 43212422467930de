//! InstanceGroups that kOps refuses, though an earlier release accepted them.

use std::collections::BTreeSet;

use crate::upgrade::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::Rule,
};

fn size(field: &Field) -> Option<i64> {
    field.text().parse().ok()
}

fn wrong_name_label(group: &Field) -> Option<Hit> {
    let label = group.at("spec.cloudLabels").key("kops.k8s.io/instancegroup");
    label.hit_if(label.is_set() && !label.equals(&group.at("metadata.name").text()))
}

fn repeated_taints(group_spec: &Field) -> Vec<Hit> {
    let mut seen = BTreeSet::new();
    hits(group_spec.key("taints").items().iter().filter_map(|taint| taint.hit_if(!seen.insert(taint.text()))))
}

/// Whether Karpenter may keep a fixed number of nodes. It may unless a list of feature gates leaves that off.
fn has_static_capacity(upgrade: &Upgrade) -> bool {
    let gates = upgrade.spec("karpenter.featureGates").text();
    let mut settings = gates.split(',').filter_map(|gate| gate.split_once('='));
    let setting = settings.rfind(|(name, _)| name.trim() == "StaticCapacity");
    gates.is_empty() || setting.is_some_and(|(_, value)| value.trim().eq_ignore_ascii_case("true"))
}

fn refused_karpenter_sizes(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for spec in upgrade.group_specs().iter().filter(|spec| spec.key("manager").equals("Karpenter")) {
        let (min, max) = (spec.key("minSize"), spec.key("maxSize"));
        found.extend(min.hit_if(size(&min).is_some_and(|min| min <= 0 || !has_static_capacity(upgrade))));
        found.extend(max.hit_if(size(&max).is_some_and(|max| max <= 0)));
    }
    found
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps refuses this cloud label unless it is the group's name",
        remedy: "Remove the label, which kOps sets itself",
        check: |upgrade| hits(upgrade.groups().iter().filter_map(wrong_name_label)),
        ..Rule::error("group-name-label", 22)
    },
    Rule {
        message: "kOps refuses a taint that is listed twice",
        remedy: "Remove the repeat",
        check: |upgrade| hits(upgrade.group_specs().iter().flat_map(repeated_taints)),
        ..Rule::error("repeated-taint", 22)
    },
    Rule {
        message: "kOps refuses a control-plane group of more than one instance",
        remedy: "Set minSize and maxSize to 1, and give each control-plane node a group of its own",
        check: |upgrade| {
            let specs = upgrade.control_plane_specs();
            let sizes = specs.iter().flat_map(|spec| [spec.key("minSize"), spec.key("maxSize")]);
            hits(sizes.filter_map(|field| field.hit_if(size(&field) > Some(1))))
        },
        ..Rule::error("control-plane-size", 25)
    },
    Rule {
        message: "kOps refuses a group's sysctl parameter that has no equals sign",
        remedy: "Write it as name=value, or remove it",
        check: |upgrade| {
            let parameters =
                upgrade.group_specs().into_iter().flat_map(|spec| spec.key("sysctlParameters").items());
            hits(parameters.filter_map(|parameter| parameter.hit_if(!parameter.text().contains('='))))
        },
        ..Rule::error("group-sysctl", 28)
    },
    Rule {
        message: "On GCE, kOps refuses a group without zones",
        remedy: "List the zones that the group's instances run in",
        only_if: |upgrade| upgrade.runs_on("gce"),
        check: |upgrade| {
            let zones = upgrade.group_specs().into_iter().map(|spec| spec.key("zones"));
            hits(zones.filter_map(|zones| zones.hit_if(zones.items().is_empty())))
        },
        ..Rule::error("gce-group-zones", 35)
    },
    Rule {
        message: "kOps refuses a size of 0 for a Karpenter group, and any minSize while the StaticCapacity gate is off",
        remedy: "Remove the field, so that Karpenter goes on sizing the group by demand",
        check: refused_karpenter_sizes,
        ..Rule::error("karpenter-group-size", 36)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let group = |fields: &str| case("{}").group(&format!("{{{fields}}}"));
        let label = |value: &str| group(&format!("cloudLabels: {{kops.k8s.io/instancegroup: {value}}}"));
        let on_gce = |spec| case("cloudProvider: gce").group(spec);
        let karpenter = |gates: &str, sizes: &str| {
            case(&format!("karpenter: {{featureGates: '{gates}'}}"))
                .group(&format!("{{manager: Karpenter, {sizes}}}"))
        };
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("group-name-label", label("other"), label("g0")),
                (
                    "repeated-taint",
                    group("taints: ['a:NoSchedule', 'a:NoSchedule']"),
                    group("taints: ['a:NoSchedule', 'b:NoSchedule']"),
                ),
                ("control-plane-size", group("role: Master, maxSize: 2"), group("role: Master, maxSize: 1")),
                ("control-plane-size", group("role: Master, minSize: 3"), group("minSize: 3")),
                ("group-sysctl", group("sysctlParameters: ['# note']"), group("sysctlParameters: ['a.b=1']")),
                ("gce-group-zones", on_gce("{}"), on_gce("zones: [us-east4-a]")),
                ("gce-group-zones", on_gce("zones: []"), group("")),
                ("karpenter-group-size", karpenter("", "minSize: 0"), karpenter("", "minSize: 2")),
                ("karpenter-group-size", karpenter("", "maxSize: 0"), group("minSize: 0, maxSize: 0")),
                (
                    "karpenter-group-size",
                    karpenter("NodeRepair=true", "minSize: 2"),
                    karpenter("NodeRepair=true, StaticCapacity=True", "minSize: 2"),
                ),
            ],
        );
    }
}

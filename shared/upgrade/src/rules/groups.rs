//! InstanceGroups that kOps refuses, though an earlier release accepted them.

use std::collections::BTreeSet;

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::{Rule, When},
};

fn size(field: &Field) -> Option<i64> {
    field.text().parse().ok()
}

fn wrong_name_label(group: &Field) -> Option<Hit> {
    let label = group.at("spec.cloudLabels").key("kops.k8s.io/instancegroup");
    label.hit_if(label.is_set() && !label.equals(&group.at("metadata.name").text()))
}

/// kOps 1.22 compares the taints' keys, and later releases the whole taints.
fn repeated_taints(upgrade: &Upgrade, group_spec: &Field) -> Vec<Hit> {
    let identity = |taint: String| match taint.find(['=', ':']) {
        Some(end) if upgrade.target_kops() == 22 => taint[..end].to_owned(),
        _ => taint,
    };
    let (taints, mut seen) = (group_spec.key("taints").items(), BTreeSet::new());
    hits(taints.iter().filter_map(|taint| taint.hit_if(!seen.insert(identity(taint.text())))))
}

/// Hits on the limits of a rolling update that are text, and no percentage.
fn limits_in_quotes(upgrade: &Upgrade) -> Vec<Hit> {
    let limits = ["rollingUpdate.maxSurge", "rollingUpdate.maxUnavailable"]
        .map(|path| upgrade.in_cluster_and_groups(path));
    let is_refused = |limit: &Field| limit.strings().iter().any(|text| !text.ends_with('%'));
    hits(limits.iter().flatten().filter_map(|limit| limit.hit_if(is_refused(limit))))
}

fn is_dns_subdomain(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !label.is_empty() && label.chars().all(is_allowed) && !label.starts_with('-') && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

/// Nodes of a gossip cluster may read their configuration from the state store, and are then not affected.
fn worker_names_that_are_denied(upgrade: &Upgrade) -> Vec<Hit> {
    let groups = upgrade.groups();
    let names = groups
        .iter()
        .filter(|group| group.at("spec.role").equals("Node"))
        .map(|group| group.at("metadata.name"));
    let found = names.filter_map(|name| name.hit_if(name.is_set() && !is_dns_subdomain(&name.text())));
    let why = "the nodes of a gossip cluster may not ask kops-controller";
    hits(found.map(|hit| if upgrade.uses_gossip() { hit.unknown_because(why) } else { hit }))
}

fn karpenter_specs<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = Field<'a>> {
    upgrade.group_specs().into_iter().filter(|spec| spec.key("manager").equals("Karpenter"))
}

/// Whether `image` is none of `ami-…`, `ssm:PARAMETER`, `NAME` and `OWNER/NAME`.
fn is_malformed_image(image: &str) -> bool {
    let lacks_a_part = image.split_once('/').is_some_and(|(owner, name)| owner.is_empty() || name.is_empty());
    image.contains("://") || image == "ssm:" || lacks_a_part && !image.starts_with("ssm:")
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
    for spec in karpenter_specs(upgrade) {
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
        ..Rule::error("group-name-label", 19)
    },
    Rule {
        message: "kOps refuses a taint that is listed twice",
        remedy: "Remove the repeat",
        check: |upgrade| hits(upgrade.group_specs().iter().flat_map(|spec| repeated_taints(upgrade, spec))),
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
    Rule {
        message: "kOps refuses a rolling update limit that is in quotes and has no percent sign",
        remedy: "Write a number without quotes, or add %. Earlier releases read it as a percentage",
        check: limits_in_quotes,
        ..Rule::error("rolling-update-text", 23)
    },
    Rule {
        when: When::Through(24),
        message: "This kOps does not create or replace a group that names no image",
        remedy: "Set the image",
        check: |upgrade| {
            hits(upgrade.group_specs().iter().filter_map(|spec| spec.key("image").hit_if_unset()))
        },
        ..Rule::warning("group-image-required", 24)
    },
    Rule {
        message: "New nodes cannot join if their group's name is not a DNS name in lower case",
        remedy: "Move the workloads to a group with such a name first",
        check: worker_names_that_are_denied,
        ..Rule::error("group-name", 34)
    },
    Rule {
        message: "kOps refuses a Karpenter group unless it is of workers on AWS",
        remedy: "Remove the field, or delete the group",
        check: |upgrade| {
            let is_refused = |spec: &Field| upgrade.runs_off("aws") || !spec.key("role").equals("Node");
            hits(karpenter_specs(upgrade).filter_map(|spec| spec.key("manager").hit_if(is_refused(&spec))))
        },
        ..Rule::error("karpenter-group-kind", 36)
    },
    Rule {
        message: "kOps refuses this form of image for a Karpenter group",
        remedy: "Give an image id, `ssm:PARAMETER`, `NAME` or `OWNER/NAME`",
        check: |upgrade| {
            let images = karpenter_specs(upgrade).map(|spec| spec.key("image"));
            hits(images.filter_map(|image| image.hit_if(is_malformed_image(image.text().trim()))))
        },
        ..Rule::error("karpenter-group-image", 36)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    const SAME_KEY: &str = "taints: ['a=b:NoSchedule', 'a=b:NoExecute']";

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
                ("repeated-taint", group(SAME_KEY), group(SAME_KEY).kops(22, 23)),
                (
                    "rolling-update-text",
                    group("rollingUpdate: {maxSurge: '1'}"),
                    group("rollingUpdate: {maxSurge: 1, maxUnavailable: 5%}"),
                ),
                ("group-image-required", group(""), group("image: ami-1")),
                ("group-name", group("").rename_group("GPU_nodes"), group("").rename_group("gpu-nodes.a")),
                ("karpenter-group-kind", karpenter("", "role: Master"), karpenter("", "")),
                (
                    "karpenter-group-image",
                    karpenter("", "image: owner/"),
                    karpenter("", "image: 'ssm:/aws/image'"),
                ),
            ],
        );
    }
}

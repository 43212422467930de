//! Disks, images, and the scripts that run on the machines.

mod scripts;

use self::scripts::Package;
use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::{Rule, When},
};

/// Words by which the names of the distributions' own images are recognized.
const RHEL_FAMILY: &[&str] = &["rhel", "centos", "rocky", "alma", "fedora", "amzn", "al2023", "amazonlinux"];
const OTHER_SYSTEMS: &[&str] = &["ubuntu", "debian", "flatcar", "cos-"];

fn image_name_contains(upgrade: &Upgrade, group_spec: &Field, words: &[&str]) -> bool {
    let image = upgrade.image_of(group_spec).to_lowercase();
    words.iter().any(|word| image.contains(word))
}

fn has_custom_image(upgrade: &Upgrade, group_spec: &Field) -> bool {
    group_spec.key("image").is_set()
        && !image_name_contains(upgrade, group_spec, RHEL_FAMILY)
        && !image_name_contains(upgrade, group_spec, OTHER_SYSTEMS)
}

/// Hits on the scripts that use one of `packages`, which kOps stops installing on every operating system.
fn dropped_packages(upgrade: &Upgrade, packages: &[Package]) -> Vec<Hit> {
    let mut groups = upgrade.group_specs();
    if groups.is_empty() {
        // Scripts are checked group by group. This empty group gets the cluster's own scripts checked.
        groups.push(Field::new("", None));
    }
    scripts::using_packages(upgrade, &groups, packages)
}

fn dropped_rhel_packages(upgrade: &Upgrade) -> Vec<Hit> {
    let packages = ["wget", "curl", "python2", "git"].map(Package::named);
    let on_groups = |is_selected: fn(&Upgrade, &Field) -> bool| {
        let groups: Vec<_> =
            upgrade.group_specs().into_iter().filter(|group| is_selected(upgrade, group)).collect();
        scripts::using_packages(upgrade, &groups, &packages)
    };
    let mut found = on_groups(|upgrade, group| image_name_contains(upgrade, group, RHEL_FAMILY));
    for hit in on_groups(has_custom_image) {
        found.push(hit.unknown_because("the image's name does not tell its system"));
    }
    found
}

/// Hits on the Flatcar groups that update themselves.
fn self_updating_flatcar(upgrade: &Upgrade) -> Vec<Hit> {
    hits(upgrade.group_specs().iter().filter_map(|group| {
        let policy = group.key("updatePolicy").or(upgrade.spec("updatePolicy"));
        group
            .key("image")
            .hit_if(image_name_contains(upgrade, group, &["flatcar"]) && !policy.equals("external"))
    }))
}

/// Hits on the groups that rely on the default `instanceMetadata`, where this upgrade changes that default.
fn default_instance_metadata(upgrade: &Upgrade) -> Vec<Hit> {
    let (groups, release) = if upgrade.first_runs_kubernetes(27) {
        (upgrade.group_specs(), 27)
    } else if upgrade.first_runs_kubernetes(26) && upgrade.uses_service_account_roles() {
        (upgrade.control_plane_specs(), 26)
    } else {
        return Vec::new();
    };
    groups
        .iter()
        .filter(|group| !group.key("role").equals("Bastion"))
        .filter_map(|group| group.key("instanceMetadata").hit_if_unset())
        .map(|hit| hit.with_release(release))
        .collect()
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "Root volumes now default to 64 GB on the control plane, 128 GB on nodes and 32 GB on bastions",
        remedy: "To keep a size, set the group's rootVolumeSize",
        check: |upgrade| {
            hits(upgrade.group_specs().iter().filter_map(|group| group.key("rootVolumeSize").hit_if_unset()))
        },
        ..Rule::info("root-volume-size", 7)
    },
    Rule {
        message: "Root volumes are now gp3 and encrypted by default",
        remedy: "To keep them as they are, set the group's rootVolumeType: gp2 and rootVolumeEncryption: false",
        only_if: |upgrade| upgrade.runs_on("aws"),
        check: |upgrade| {
            let groups = upgrade.group_specs();
            let fields = groups
                .iter()
                .flat_map(|group| [group.key("rootVolumeType"), group.key("rootVolumeEncryption")]);
            hits(fields.filter_map(|field| field.hit_if_unset()))
        },
        ..Rule::info("root-volume-defaults", 20)
    },
    Rule {
        message: "Flatcar no longer reboots by itself after an update",
        remedy: "Install the Flatcar Linux Update Operator",
        check: self_updating_flatcar,
        ..Rule::info("flatcar-reboots", 26)
    },
    Rule {
        when: When::From,
        message: "From Kubernetes 1.27 (1.26 on a control plane with service account roles), pods off the host network cannot reach instance metadata",
        remedy: "Give those pods service account roles, or set the group's instanceMetadata.httpPutResponseHopLimit: 3",
        only_if: |upgrade| upgrade.runs_on("aws"),
        check: default_instance_metadata,
        ..Rule::warning("instance-metadata", 26)
    },
    Rule {
        message: "wget, curl, python2 and git are no longer installed on the RHEL family",
        remedy: "Add it to spec.packages, or install it in the script",
        check: dropped_rhel_packages,
        ..Rule::warning("packages-rhel", 28)
    },
    Rule {
        message: "ebtables, ethtool and socat are no longer installed",
        remedy: "Add it to spec.packages, or install it in the script",
        check: |upgrade| dropped_packages(upgrade, &["ebtables", "ethtool", "socat"].map(Package::named)),
        ..Rule::warning("packages-network-tools", 34)
    },
    Rule {
        message: "bridge-utils, conntrack, pigz and libltdl are no longer installed",
        remedy: "Add it to spec.packages, or install it in the script",
        check: |upgrade| {
            let packages = [
                Package { name: "bridge-utils", alias: Some("brctl") },
                Package::named("conntrack"),
                Package { name: "pigz", alias: Some("unpigz") },
                Package { name: "libltdl", alias: Some("libltdl7") },
            ];
            dropped_packages(upgrade, &packages)
        },
        ..Rule::warning("packages-host-tools", 35)
    },
    Rule {
        message: "The channels binary is no longer on the machines",
        remedy: "Stop calling it, and list your add-ons in spec.addons",
        check: |upgrade| {
            scripts::with_line(upgrade, |line| {
                line.contains("bin/channels")
                    || line.contains("channels apply")
                    || line.contains("channels get")
            })
        },
        ..Rule::warning("channels-binary", 36)
    },
    Rule {
        message: "protokube and its service are no longer on the machines",
        remedy: "Remove the reference; order a unit against kubelet.service instead",
        check: |upgrade| scripts::with_line(upgrade, |line| line.contains("protokube")),
        ..Rule::warning("protokube", 37)
    },
    Rule {
        message: "Control-plane user data no longer holds this cloud's API credentials",
        remedy: "If the script reads them from its environment, set them in the script",
        only_if: |upgrade| ["digitalocean", "hetzner", "scaleway"].iter().any(|cloud| upgrade.runs_on(cloud)),
        check: |upgrade| hits(scripts::all(upgrade).iter().map(Field::hit_redacted)),
        ..Rule::warning("user-data-credentials", 37)
    },
    Rule {
        message: "A machine now needs curl and xz to boot, and this is not a stock image by its name",
        remedy: "Check that the image has both",
        check: |upgrade| {
            hits(
                upgrade
                    .group_specs()
                    .iter()
                    .filter_map(|group| group.key("image").hit_if(has_custom_image(upgrade, group))),
            )
        },
        ..Rule::warning("custom-image-tools", 37)
    },
];

#[cfg(test)]
mod tests {
    use base64::{Engine, engine::general_purpose::STANDARD};

    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    use crate::report::Severity;

    fn hook(text: &str) -> Case {
        case(&format!("hooks: [{{manifest: \"{text}\"}}]"))
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let group = |spec: &str| case("{}").group(spec);
        let irsa = || case("iam: {useServiceAccountExternalPermissions: true}").kops(25, 26);
        let asset = |content: &str| {
            case(&format!("fileAssets: [{{isBase64: true, content: {}}}]", STANDARD.encode(content)))
        };
        let user_data = "additionalUserData: [{content: date}]";
        assert_rules_fire_and_miss(
            RULES,
            [
                ("root-volume-size", group("{}"), group("rootVolumeSize: 20")),
                (
                    "root-volume-defaults",
                    group("rootVolumeType: gp2"),
                    case("cloudProvider: gce").group("{}"),
                ),
                (
                    "flatcar-reboots",
                    group("image: Flatcar-stable"),
                    case("updatePolicy: external").group("image: Flatcar-stable"),
                ),
                ("instance-metadata", group("{}").kops(26, 27), group("instanceMetadata: {}").kops(26, 27)),
                ("instance-metadata", group("{}").kops(28, 28).kubernetes(26, 27), group("{}").kops(27, 28)),
                ("instance-metadata", irsa().group("role: Master"), irsa().group("{}")),
                (
                    "packages-rhel",
                    hook("wget a").group("image: RHEL-8"),
                    hook("wget a").group("image: ubuntu"),
                ),
                (
                    "packages-network-tools",
                    hook("/sbin/ethtool -K"),
                    hook("/sbin/ethtool -K").group("packages: [ethtool]"),
                ),
                ("packages-network-tools", hook(r"set -e\nsocat"), hook(r"apt install socat\nsocat")),
                ("packages-host-tools", hook("brctl show"), hook("modprobe nf_conntrack")),
                (
                    "packages-host-tools",
                    hook("conntrack -F"),
                    case("hooks: [{execContainer: {command: [conntrack]}}]"),
                ),
                ("channels-binary", hook("/opt/kops/bin/channels"), hook("echo channels")),
                ("protokube", case("hooks: [{before: [protokube.service]}]"), hook("# protokube")),
                ("protokube", asset("protokube"), asset("kubelet")),
                (
                    "protokube",
                    group("additionalUserData: [{content: protokube}]"),
                    hook("protokube").kops(37, 37),
                ),
                ("user-data-credentials", case("cloudProvider: hetzner").group(user_data), group(user_data)),
                (
                    "custom-image-tools",
                    group("image: ami-0123"),
                    group("image: 099720109477/ubuntu/images/noble"),
                ),
            ],
        );
    }

    #[test]
    fn protokube_is_a_warning_that_does_not_show_the_script() {
        let finding = hook("TOKEN=abc protokube").findings("protokube").remove(0);
        assert_eq!((finding.severity, finding.value.as_str()), (Severity::Warning, "set"));
    }

    #[test]
    fn disk_sizes_are_a_note() {
        assert_eq!(case("{}").group("{}").findings("root-volume-size")[0].severity, Severity::Info);
    }

    #[test]
    fn a_package_on_an_image_of_no_known_system_is_unknown() {
        assert!(hook("git pull").group("image: ami-0123").findings("packages-rhel")[0].unknown);
    }
}

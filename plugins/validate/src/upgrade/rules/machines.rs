//! Disks, images, and the scripts that run on the machines. A script's text is never shown.

use base64::{Engine, engine::general_purpose::STANDARD};

use super::{Hit, Rule, Upgrade, When, hits};
use crate::upgrade::field::Field;

/// Parts of the names of stock images.
const RHEL_FAMILY: &[&str] = &["rhel", "centos", "rocky", "alma", "fedora", "amzn", "al2023", "amazonlinux"];
const OTHER_SYSTEMS: &[&str] = &["ubuntu", "debian", "flatcar", "cos-"];

fn image_is(group: &Field, names: &[&str]) -> bool {
    let image = group.key("image").text().to_lowercase();
    names.iter().any(|name| image.contains(name))
}

fn has_custom_image(group: &Field) -> bool {
    group.key("image").is_set() && !image_is(group, RHEL_FAMILY) && !image_is(group, OTHER_SYSTEMS)
}

/// The enabled hooks and the user data of one spec.
fn scripts_of<'a>(spec: &Field<'a>) -> Vec<Field<'a>> {
    let all = ["hooks", "additionalUserData"].into_iter().flat_map(|list| spec.key(list).items());
    all.filter(|script| !script.key("disabled").is_true()).collect()
}

fn scripts<'a>(upgrade: &Upgrade<'a>) -> Vec<Field<'a>> {
    [upgrade.cluster().key("spec")].iter().chain(&upgrade.group_specs()).flat_map(scripts_of).collect()
}

/// The lines of a script or file asset, without comments.
fn lines(item: &Field) -> Vec<String> {
    let decoded =
        item.key("isBase64").is_true().then(|| STANDARD.decode(item.key("content").text().trim()).ok());
    let text =
        item.strings().join("\n") + "\n" + &String::from_utf8_lossy(&decoded.flatten().unwrap_or_default());
    text.lines().filter(|line| !line.trim_start().starts_with('#')).map(str::to_owned).collect()
}

fn has_word(line: &str, word: &str) -> bool {
    line.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c)).any(|other| other == word)
}

/// The scripts and file assets with a line that `mentions` something.
fn mentioning(upgrade: &Upgrade, mentions: fn(&str) -> bool) -> Vec<Hit> {
    let assets = upgrade.in_cluster_and_groups("fileAssets");
    let items = scripts(upgrade).into_iter().chain(assets.iter().flat_map(Field::items));
    hits(items.filter(|item| lines(item).iter().any(|line| mentions(line))).map(|item| item.hit_redacted()))
}

/// The packages, each given with its command, that a script uses on the host and that nothing installs.
fn missing<'p>(
    upgrade: &Upgrade,
    group: &Field,
    script: &Field,
    packages: &[(&'p str, &str)],
) -> Vec<&'p str> {
    let lines = lines(script);
    let says = |word: &str| lines.iter().any(|line| has_word(line, word));
    if script.key("execContainer").is_set() && !says("chroot") && !says("nsenter") {
        return Vec::new();
    }
    let listed = [upgrade.spec("packages").strings(), group.key("packages").strings()].concat();
    let installed = |package: &str| {
        listed.iter().any(|name| name.contains(package))
            || lines.iter().any(|line| has_word(line, "install") && line.contains(package))
    };
    let used = packages.iter().filter(|(package, command)| says(package) || says(command));
    used.map(|(package, _)| *package).filter(|package| !installed(package)).collect()
}

/// The scripts that miss one of these packages on one of these groups.
fn needing(upgrade: &Upgrade, groups: &[Field], packages: &[(&str, &str)]) -> Vec<Hit> {
    let mut found = Vec::new();
    for group in groups {
        for script in scripts_of(&upgrade.cluster().key("spec")).iter().chain(&scripts_of(group)) {
            let names = missing(upgrade, group, script, packages).join(", ");
            found.extend((!names.is_empty()).then(|| Hit::new(&script.name, format!("uses {names}"))));
        }
    }
    found
}

/// The groups, or an empty one in their place, so that the cluster's hooks are judged in any case.
fn any_groups<'a>(upgrade: &Upgrade<'a>) -> Vec<Field<'a>> {
    if upgrade.documents.groups.is_empty() { vec![Field::new("", None)] } else { upgrade.group_specs() }
}

fn rhel_packages(upgrade: &Upgrade) -> Vec<Hit> {
    let packages = [("wget", "wget"), ("curl", "curl"), ("python2", "python2"), ("git", "git")];
    let on = |is_meant: fn(&Field) -> bool| {
        needing(upgrade, &upgrade.group_specs().into_iter().filter(is_meant).collect::<Vec<_>>(), &packages)
    };
    let unsure = on(has_custom_image)
        .into_iter()
        .map(|hit| hit.unknown_because("the image's name does not tell its system"));
    hits(on(|group| image_is(group, RHEL_FAMILY)).into_iter().chain(unsure))
}

fn metadata_defaults(upgrade: &Upgrade) -> Vec<Hit> {
    let (groups, release) = match () {
        () if !upgrade.runs_on("aws") => return Vec::new(),
        () if upgrade.first_runs_kubernetes(27) => (upgrade.group_specs(), 27),
        () if upgrade.first_runs_kubernetes(26)
            && upgrade.spec("iam.useServiceAccountExternalPermissions").is_true() =>
        {
            (upgrade.control_plane_specs(), 26)
        }
        () => return Vec::new(),
    };
    let with_pods = groups.iter().filter(|group| !group.key("role").equals("Bastion"));
    hits(
        with_pods
            .filter_map(|group| group.key("instanceMetadata").hit_if_unset())
            .map(|hit| hit.with_release(release)),
    )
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
        check: |upgrade| {
            let fields = upgrade
                .group_specs()
                .into_iter()
                .flat_map(|group| [group.key("rootVolumeType"), group.key("rootVolumeEncryption")]);
            hits(fields.filter_map(|field| field.hit_if_unset()).filter(|_| upgrade.runs_on("aws")))
        },
        ..Rule::info("root-volume-defaults", 20)
    },
    Rule {
        message: "Flatcar no longer reboots by itself after an update",
        remedy: "Install the Flatcar Linux Update Operator",
        check: |upgrade| {
            let external = |group: &Field| match group.key("updatePolicy") {
                own if own.is_set() => own.equals("external"),
                _ => upgrade.spec("updatePolicy").equals("external"),
            };
            hits(upgrade.group_specs().iter().filter_map(|group| {
                group.key("image").hit_if(image_is(group, &["flatcar"]) && !external(group))
            }))
        },
        ..Rule::info("flatcar-reboots", 26)
    },
    Rule {
        when: When::From,
        message: "From Kubernetes 1.27 (1.26 on a control plane with service account roles), pods off the host network cannot reach instance metadata",
        remedy: "Give those pods service account roles, or set the group's instanceMetadata.httpPutResponseHopLimit: 3",
        check: metadata_defaults,
        ..Rule::warning("instance-metadata", 26)
    },
    Rule {
        message: "wget, curl, python2 and git are no longer installed on the RHEL family",
        remedy: "Add it to spec.packages, or install it in the script",
        check: rhel_packages,
        ..Rule::warning("packages-rhel", 28)
    },
    Rule {
        message: "ebtables, ethtool and socat are no longer installed",
        remedy: "Add it to spec.packages, or install it in the script",
        check: |upgrade| {
            needing(
                upgrade,
                &any_groups(upgrade),
                &[("ebtables", "ebtables"), ("ethtool", "ethtool"), ("socat", "socat")],
            )
        },
        ..Rule::warning("packages-network-tools", 34)
    },
    Rule {
        message: "bridge-utils, conntrack, pigz and libltdl are no longer installed",
        remedy: "Add it to spec.packages, or install it in the script",
        check: |upgrade| {
            let packages = [
                ("bridge-utils", "brctl"),
                ("conntrack", "conntrack"),
                ("pigz", "unpigz"),
                ("libltdl", "libltdl7"),
            ];
            needing(upgrade, &any_groups(upgrade), &packages)
        },
        ..Rule::warning("packages-host-tools", 35)
    },
    Rule {
        message: "The channels binary is no longer on the machines",
        remedy: "Stop calling it, and list your add-ons in spec.addons",
        check: |upgrade| {
            mentioning(upgrade, |line| {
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
        check: |upgrade| mentioning(upgrade, |line| line.contains("protokube")),
        ..Rule::warning("protokube", 37)
    },
    Rule {
        message: "Control-plane user data no longer holds this cloud's API credentials",
        remedy: "If the script reads them from its environment, set them in the script",
        check: |upgrade| {
            let affected = ["digitalocean", "hetzner", "scaleway"].iter().any(|cloud| upgrade.runs_on(cloud));
            hits(scripts(upgrade).iter().filter(|_| affected).map(Field::hit_redacted))
        },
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
                    .filter_map(|group| group.key("image").hit_if(has_custom_image(group))),
            )
        },
        ..Rule::warning("custom-image-tools", 37)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    use crate::upgrade::finding::Severity;

    fn hook(text: &str) -> Case {
        case(&format!("hooks: [{{manifest: \"{text}\"}}]"))
    }

    #[test]
    fn each_rule_fires_and_just_misses() {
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

//! The container runtime.

use kops_model::version::Version;

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::{Rule, When},
};

const OLD_CRI_PLUGIN: &str = "io.containerd.grpc.v1.cri";

/// The major and minor of a containerd version.
type Release = (u64, u64);

/// Hits on the `containerd.version` pins that are affected, and unknown hits on those that are not versions.
fn containerd_pins(upgrade: &Upgrade, is_affected: fn((u64, u64, u64)) -> bool) -> Vec<Hit> {
    let pins = upgrade.in_cluster_and_groups("containerd.version");
    hits(pins.iter().filter_map(|pin| pin.hit_if_version(|version| is_affected(version.numbers()))))
}

/// Drops the hits on pins that are not versions, so that only `containerd-too-old` reports those.
fn without_unknown(found: Vec<Hit>) -> Vec<Hit> {
    hits(found.into_iter().filter(|hit| !hit.unknown))
}

/// The containerd that the target kOps installs where no version is pinned.
fn default_containerd(upgrade: &Upgrade) -> Release {
    match (upgrade.target_kops(), upgrade.target_kubernetes()) {
        (37.., _) => (2, 3),
        (_, 32..) => (2, 2),
        _ => (1, 7),
    }
}

/// The `containerd` settings, of the cluster and of each group, under which kOps installs containerd
/// `oldest` or newer. Each comes with the release that is installed.
fn settings_for_containerd<'a>(upgrade: &Upgrade<'a>, oldest: Release) -> Vec<(Field<'a>, Release)> {
    let mut found = Vec::new();
    for settings in upgrade.in_cluster_and_groups("containerd") {
        let effective = |key| settings.key(key).or(upgrade.spec("containerd").key(key));
        let installed = match effective("version").text().parse::<Version>() {
            Ok(pin) => (pin.major(), pin.minor()),
            Err(_) => default_containerd(upgrade),
        };
        if installed >= oldest && !effective("skipInstall").is_true() {
            found.push((settings, installed));
        }
    }
    found
}

/// Hits on the affected keys of `configAdditions`, where kOps installs containerd `oldest` or newer. Their
/// values are never shown, since registry passwords are set this way.
fn config_additions(upgrade: &Upgrade, oldest: Release, is_affected: fn(&str) -> bool) -> Vec<Hit> {
    let entries = settings_for_containerd(upgrade, oldest)
        .into_iter()
        .flat_map(|(settings, _)| settings.key("configAdditions").entries());
    hits(entries.filter(|(key, _)| is_affected(key)).map(|(_, entry)| entry.hit_redacted()))
}

/// Whether version 3 of containerd's configuration moves this key. It moves everything out of the old CRI
/// plugin except the streaming server's settings.
fn moved_in_v3(key: &str) -> bool {
    key.split_once(OLD_CRI_PLUGIN)
        .is_some_and(|(_, rest)| !rest.contains("stream") && !rest.contains("disable_tcp_service"))
}

/// Whether version 4 of containerd's configuration ignores this key, which version 3 still read.
fn ignored_in_v4(key: &str) -> bool {
    let table = key.split('.').next().unwrap_or(key).trim_matches('"');
    let is_server_setting = ["grpc", "ttrpc", "metrics", "debug"].contains(&table)
        && !["debug.level", "debug.format"].contains(&key);
    let stayed_in_old_plugin = key.contains(OLD_CRI_PLUGIN) && !moved_in_v3(key);
    is_server_setting || stayed_in_old_plugin
}

/// Whether this TOML text has the line `version = 4`.
fn declares_v4(config: &str) -> bool {
    config.lines().any(|line| {
        line.split('#').next().unwrap_or(line).split_whitespace().collect::<String>() == "version=4"
    })
}

fn config_overrides_before_v4(upgrade: &Upgrade) -> Vec<Hit> {
    settings_for_containerd(upgrade, (2, 3))
        .iter()
        .map(|(settings, _)| settings.key("configOverride"))
        .filter(|config| config.is_set() && !declares_v4(&config.text()))
        .map(|config| config.hit_redacted())
        .collect()
}

/// Hits on the package URLs that do not name the containerd release that kOps writes its configuration for.
fn packages_of_another_release(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for (settings, (major, minor)) in settings_for_containerd(upgrade, (2, 3)) {
        for url in [settings.at("packages.urlAmd64"), settings.at("packages.urlArm64")] {
            if url.is_set() && !url.text().contains(&format!("{major}.{minor}.")) {
                found.push(url.hit());
            }
        }
    }
    found
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "Docker 1.11 to 1.13 are no longer supported",
        remedy: "Remove spec.docker.version",
        check: |upgrade| {
            let version = upgrade.spec("docker.version");
            hits(version.hit_if(["1.11", "1.12", "1.13"].iter().any(|old| version.text().starts_with(old))))
        },
        ..Rule::error("docker-too-old", 16)
    },
    Rule {
        message: "Kubernetes 1.24 cannot run on Docker",
        remedy: "Set spec.containerRuntime: containerd and roll the cluster while on Kubernetes 1.23",
        only_if: |upgrade| upgrade.target_kubernetes() >= 24,
        check: |upgrade| hits(upgrade.spec("containerRuntime").hit_if_equals("docker")),
        ..Rule::error("docker-runtime", 24)
    },
    Rule {
        message: "kOps refuses Docker settings",
        remedy: "Remove spec.docker, and move what you need to spec.containerd",
        check: |upgrade| hits(upgrade.spec("docker").hit_if_set()),
        ..Rule::error("docker-config", 29)
    },
    Rule {
        message: "crictl and nerdctl are no longer installed by default",
        remedy: "Set the field to true if you use the tool on your nodes",
        check: |upgrade| {
            let tools = [upgrade.spec("containerd.installCriCtl"), upgrade.spec("containerd.installNerdCtl")];
            hits(tools.iter().filter_map(Field::hit_if_unset))
        },
        ..Rule::info("containerd-tools", 34)
    },
    Rule {
        message: "kOps writes version 3 of containerd's configuration, in which this key has moved",
        remedy: "Move it to `plugins.\"io.containerd.cri.v1.runtime\"` or `plugins.\"io.containerd.cri.v1.images\"`",
        check: |upgrade| config_additions(upgrade, (2, 0), moved_in_v3),
        ..Rule::error("containerd-config-v3", 36)
    },
    Rule {
        message: "kOps refuses containerd below 2.1",
        remedy: "Remove the pin, or set it to 2.3.4",
        check: |upgrade| containerd_pins(upgrade, |version| version < (2, 1, 0)),
        ..Rule::error("containerd-too-old", 37)
    },
    Rule {
        when: When::From,
        message: "containerd 2.1 is deprecated, and kOps 1.38 drops it",
        remedy: "Remove the pin, or set it to 2.3.4",
        check: |upgrade| without_unknown(containerd_pins(upgrade, |version| matches!(version, (2, 1, _)))),
        ..Rule::warning("containerd-deprecated", 37)
    },
    Rule {
        message: "containerd 2.3.0 to 2.3.3 start no pod when the sandbox image has a digest, as kOps' has",
        remedy: "Remove the pin, or set it to 2.3.4",
        check: |upgrade| {
            without_unknown(containerd_pins(upgrade, |version| matches!(version, (2, 3, 0..=3))))
        },
        ..Rule::error("containerd-sandbox-digest", 37)
    },
    Rule {
        message: "For containerd 2.3 kOps writes version 4 of its configuration, which ignores this key",
        remedy: "Move it to its version 4 path; `containerd config migrate` shows which",
        check: |upgrade| config_additions(upgrade, (2, 3), ignored_in_v4),
        ..Rule::warning("containerd-config-v4", 37)
    },
    Rule {
        message: "containerd 2.3 does not start if a drop-in file declares a higher version than this configuration",
        remedy: "Convert it with `containerd config migrate`, so that it declares `version = 4`",
        check: config_overrides_before_v4,
        ..Rule::warning("containerd-config-override", 37)
    },
    Rule {
        message: "kOps writes the configuration of containerd 2.3 or later, and this package's URL does not name that version",
        remedy: "Set containerd.version to the version in the package",
        check: packages_of_another_release,
        ..Rule::warning("containerd-package-version", 37)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{assert_rules_fire_and_miss, case},
        *,
    };

    use crate::report::Severity;

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let containerd = |fields: &str| case(&format!("containerd: {{{fields}}}"));
        let pin = |version: &str| containerd(&format!("version: {version}"));
        let added = |key: &str| format!("containerd: {{configAdditions: {{'{key}': x}}}}");
        let moved = added(r#"plugins."io.containerd.grpc.v1.cri".sandbox_image"#);
        let stayed = added(r#"plugins."io.containerd.grpc.v1.cri".stream_idle_timeout"#);
        let package =
            |version: &str| containerd(&format!("packages: {{urlArm64: 'https://a/c-{version}.tgz'}}"));
        let docker = || case("containerRuntime: docker");
        assert_rules_fire_and_miss(
            RULES,
            [
                ("docker-too-old", case("docker: {version: 1.13.1}"), case("docker: {version: 18.09.9}")),
                ("docker-runtime", docker(), docker().kubernetes(23, 23)),
                ("docker-config", case("docker: {}"), case("docker: {}").kops(27, 28)),
                ("containerd-tools", case("{}"), containerd("installCriCtl: true, installNerdCtl: false")),
                ("containerd-config-v3", case(&moved), case(&stayed)),
                ("containerd-config-v3", case("{}").group(&moved), pin("1.7.28").group(&moved)),
                ("containerd-too-old", pin("2.0.7"), pin("2.1.0")),
                (
                    "containerd-too-old",
                    case("{}").group("containerd: {version: 1.7.28}"),
                    pin("1.7.28").kops(35, 36),
                ),
                ("containerd-deprecated", pin("2.1.4"), pin("2.2.0")),
                ("containerd-sandbox-digest", pin("2.3.3"), pin("2.3.4")),
                (
                    "containerd-config-v4",
                    case(&added("metrics.address")),
                    pin("2.2.4").group(&added("metrics.address")),
                ),
                ("containerd-config-v4", case(&stayed), case(&added("debug.level"))),
                (
                    "containerd-config-override",
                    containerd("configOverride: version = 3"),
                    containerd("configOverride: version = 4"),
                ),
                ("containerd-package-version", package("2.2.4"), package("2.3.4")),
            ],
        );
    }

    #[test]
    fn an_old_containerd_is_an_error_and_an_unreadable_pin_is_unknown_once() {
        assert_eq!(
            case("containerd: {version: 2.0.7}").findings("containerd-too-old")[0].severity,
            Severity::Error
        );
        let odd = case("containerd: {version: latest}");
        let found: Vec<_> =
            RULES.iter().flat_map(|rule| odd.findings(rule.id)).filter(|finding| finding.unknown).collect();
        assert_eq!(found.len(), 1);
    }
}

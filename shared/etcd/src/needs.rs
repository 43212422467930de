//! What a node needs before etcd can start from image volumes.
//!
//! A stored manifest is loaded at every boot, so both the live Node (after a reboot) and the group's next
//! instance must meet each need.

use kops_model::{
    node::Node,
    snapshot::Group,
    version::{CONTAINERD_FOR_IMAGE_VOLUMES, Version},
};
use serde::Serialize;

#[allow(deprecated, reason = "its released path")]
pub use crate::compat::why_next_cannot_start;
use crate::{
    backup::Backups,
    manifest::{Layout, Manifest},
    stored::{NodeConfig, StoredGroup},
};

const UPDATE: &str =
    "then run `kops update cluster --yes` and `kubectl kops-rolling-update --role control-plane --yes`";

/// Whether a need is met. The worst sorts last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It is.
    Met,
    /// It cannot be told.
    Unknown,
    /// It is not.
    Unmet,
}

/// One need, judged for one thing.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Check {
    /// The need.
    pub need: &'static str,
    /// What was judged.
    pub of: String,
    /// The verdict.
    pub status: Status,
    /// What was found.
    pub found: String,
    /// What to do, unless it is met.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Check {
    /// A check whose verdict is `met`, where `None` is unknown.
    pub fn new(
        need: &'static str,
        of: &str,
        met: Option<bool>,
        found: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        let status = met.map_or(Status::Unknown, |met| if met { Status::Met } else { Status::Unmet });
        Self {
            need,
            of: of.to_owned(),
            status,
            found: found.into(),
            remedy: (status != Status::Met).then(|| remedy.into()),
        }
    }
}

/// The software of one machine, as far as it is known.
#[derive(Debug, Clone, Default)]
pub struct Host {
    kubelet: Option<Version>,
    gate: ImageVolumeGate,
    containerd: Option<Version>,
    /// The operating system brings containerd, and the spec's version means nothing.
    system_containerd: bool,
}

fn brings_containerd(system: &str) -> bool {
    let system = system.to_lowercase();
    ["flatcar", "container-optimized", "cos-cloud"].iter().any(|name| system.contains(name))
}

/// The kubelet's `ImageVolume` feature gate.
#[derive(Debug, Clone, Copy, Default)]
enum ImageVolumeGate {
    /// The kubelet's configuration could not be read.
    #[default]
    Unknown,
    /// The default of the kubelet's version applies.
    Unset,
    On,
    Off,
}

fn gate(config: &NodeConfig) -> ImageVolumeGate {
    match config.kubelet.feature_gates.get("ImageVolume").map(|value| value.to_lowercase()).as_deref() {
        None => ImageVolumeGate::Unset,
        Some("true" | "t" | "1") => ImageVolumeGate::On,
        Some(_) => ImageVolumeGate::Off,
    }
}

impl Host {
    /// A running Node. A reboot configures it from the stored `config` again.
    pub fn live(node: &Node, config: Option<&NodeConfig>) -> Self {
        Self {
            kubelet: node.info.kubelet_version.parse().ok(),
            gate: config.map_or(ImageVolumeGate::Unknown, gate),
            containerd: node.containerd(),
            system_containerd: brings_containerd(&node.info.os_image),
        }
    }

    /// The group's next instance. Where kOps does not install containerd, an up-to-date Node of the group
    /// shows which it will be.
    pub fn next_in(group: &Group, config: Option<&NodeConfig>) -> Self {
        let Some(config) = config else { return Self::default() };
        let current = group.instances.iter().filter(|i| !i.is_outdated());
        let twin = current
            .filter_map(|instance| instance.node.as_ref())
            .map(|node| Self::live(node, None))
            .next()
            .unwrap_or_default();
        let system = twin.system_containerd
            || group.spec.spec.image.as_deref().is_some_and(brings_containerd)
            || config.containerd.skip_install;
        let own = system || config.containerd.packages.is_some();
        Self {
            kubelet: config.kubernetes.as_deref().and_then(|text| text.parse().ok()),
            gate: gate(config),
            containerd: if own {
                twin.containerd
            } else {
                config.containerd.version.as_deref().and_then(|text| text.parse().ok())
            },
            system_containerd: system,
        }
    }

    /// Judges its kubelet, the kubelet's gate and its containerd. `of` names it.
    pub fn checks(&self, of: &str) -> [Check; 3] {
        let shown = |version: &Option<Version>| version.as_ref().map_or("unknown".into(), Version::to_string);
        let minor = self.kubelet.as_ref().map(Version::minor);
        let (gate, found) = match (self.gate, minor) {
            (ImageVolumeGate::On, _) => (Some(true), "on"),
            (ImageVolumeGate::Off, _) => (Some(false), "set to false"),
            (ImageVolumeGate::Unset, Some(35..)) => (Some(true), "on by default"),
            (ImageVolumeGate::Unset, Some(_)) => (Some(false), "off by default"),
            (ImageVolumeGate::Unset, None) | (ImageVolumeGate::Unknown, _) => (None, "unknown"),
        };
        let containerd = match self.system_containerd {
            true => "set the group's spec.image to a system with containerd 2.1 or later",
            false => {
                "set spec.containerd.version to 2.1.0 or later, also in the group's spec and in containerd.packages if they name one"
            }
        };
        let recent =
            self.containerd.as_ref().map(|version| version.numbers() >= CONTAINERD_FOR_IMAGE_VOLUMES);
        [
            Check::new(
                "kubelet",
                of,
                minor.map(|minor| minor >= 32),
                shown(&self.kubelet),
                "upgrade to Kubernetes 1.32 or later; `kubectl kops-validate upgrade` shows the path",
            ),
            Check::new(
                "ImageVolume gate",
                of,
                gate,
                found,
                format!(
                    "set spec.masterKubelet.featureGates.ImageVolume: \"true\", and unset it in the group's spec.kubelet; {UPDATE}"
                ),
            ),
            Check::new("containerd", of, recent, shown(&self.containerd), format!("{containerd}; {UPDATE}")),
        ]
    }
}

/// Judges etcd-manager's own age.
pub fn manager(manifest: &Manifest, of: &str) -> Check {
    let problem = manifest.why_manager_too_old();
    let met = manifest.manager_date().map(|_| problem.is_none());
    let found = problem.unwrap_or_else(|| format!("v3.0.{}", manifest.manager_date().unwrap_or_default()));
    Check::new(
        "etcd-manager",
        of,
        met,
        found,
        format!("use kOps 1.34 or later, with no etcdClusters[].manager.image; {UPDATE}"),
    )
}

/// Judges whether `manifest` has the binaries that its member runs, is asked to run, and would restore with.
pub fn binaries(manifest: &Manifest, of: &str, backups: &Backups, in_spec: Option<&str>) -> Vec<Check> {
    let remedy = format!("set etcdClusters[].version to one that this kOps ships; {UPDATE}");
    let check = |need, version: Option<&str>| {
        let met = version.map(|version| manifest.provides(version));
        let found = version.map_or("no backup tells its version".into(), |version| {
            format!("{version}{}", if manifest.provides(version) { "" } else { " is not in the manifest" })
        });
        Check::new(need, of, met, found, &*remedy)
    };
    let running = backups.running_version();
    let mut wanted: Vec<_> = backups
        .wanted_version
        .as_deref()
        .into_iter()
        .chain(in_spec.map(|v| v.trim_start_matches('v')))
        .collect();
    wanted.dedup();
    let restoring = running.and_then(minor_of).and_then(|minor| version_for_restore(manifest, minor));
    let mut checks = vec![check("running etcd", running)];
    checks.extend(wanted.into_iter().map(|version| check("wanted etcd", Some(version))));
    checks.extend(restoring.map(|version| check("etcd for a restore", Some(version))));
    checks
}

fn minor_of(version: &str) -> Option<u64> {
    version.parse::<Version>().ok().map(|version| version.minor())
}

/// The etcd with which this etcd-manager restores a backup of that minor, where we know it.
fn version_for_restore(manifest: &Manifest, minor: u64) -> Option<&'static str> {
    match (minor, manifest.manager_date()?) {
        (5, ..20260512) => Some("3.5.7"),
        (5, _) => Some("3.5.30"),
        (6, 20260512..) => Some("3.6.11"),
        _ => None,
    }
}

/// Why the etcd-manager of `manifest` is sure to fail at restoring a backup that etcd `version` made.
pub fn why_cannot_restore(manifest: &Manifest, version: &str) -> Option<String> {
    let minor = minor_of(version)?;
    let has_minor = manifest.binaries.iter().any(|binary| minor_of(&binary.version) == Some(minor));
    match (manifest.layout, version_for_restore(manifest, minor)) {
        // Its image holds the binaries, and we cannot look inside.
        (Layout::Bundled, _) => None,
        _ if !has_minor => Some(format!("it has no etcd 3.{minor}")),
        (_, Some(needed)) if !manifest.provides(needed) => {
            Some(format!("it lacks etcd {needed}, which a restore uses"))
        }
        (Layout::InitContainers, _) if minor >= 6 => Some("its init containers copy no etcdutl".into()),
        _ => None,
    }
}

/// Why a stored manifest with image volumes is sure not to start on the group's next instance.
pub fn why_next_instance_cannot_start(group: &Group, stored: &StoredGroup) -> Option<String> {
    let manifests = stored.manifests.iter().filter_map(|stored| stored.parsed.as_ref().ok());
    let mut mounted = manifests.filter(|manifest| manifest.layout == Layout::ImageVolumes).peekable();
    mounted.peek()?;
    let mut checks = mounted
        .map(|manifest| manager(manifest, ""))
        .chain(Host::next_in(group, stored.config.as_ref()).checks(""));
    let unmet = checks.find(|check| check.status == Status::Unmet)?;
    Some(format!(
        "its etcd manifest has image volumes, which its next instance cannot use ({}: {}); {}",
        unmet.need, unmet.found, unmet.remedy?
    ))
}

#[cfg(test)]
mod tests {
    use Status::{Met, Unknown, Unmet};
    use kops_model::fixture::Example;

    use super::*;
    use crate::{
        backup::Backup,
        manifest::tests::{copying, mounting},
        stored::StoredManifest,
    };

    fn config(kubernetes: &str, gates: &str, containerd: &str) -> NodeConfig {
        let text = format!(
            "KubernetesVersion: {kubernetes}\nKubeletConfig: {{featureGates: {{{gates}}}}}\ncontainerdConfig: {{{containerd}}}"
        );
        NodeConfig::parse(text.as_bytes(), String::new()).unwrap()
    }

    /// A group whose one Node runs containerd 1.7 on `system`.
    fn group(system: &str, outdated: bool) -> Group {
        let mut cluster = Example::default().control_plane(1);
        let info = &mut cluster.node("cp0-0").info;
        (info.os_image, info.container_runtime_version) = (system.into(), "containerd://1.7.24~ds1".into());
        if outdated { cluster.outdated() } else { cluster }.snapshot().groups[0].clone()
    }

    fn next(group: &Group, config: Option<&NodeConfig>) -> [Status; 3] {
        Host::next_in(group, config).checks("").map(|check| check.status)
    }

    #[test]
    fn each_need_has_its_threshold_and_the_gate_is_on_by_default_from_1_35() {
        let group = group("Ubuntu", false);
        for (config, expected) in [
            (config("1.32.0", "ImageVolume: 'true'", "version: 2.1.0"), [Met, Met, Met]),
            (config("1.31.9", "ImageVolume: 'true'", "version: 2.0.9"), [Unmet, Met, Unmet]),
            (config("1.34.0", "", ""), [Met, Unmet, Unknown]),
            (config("1.35.0", "", "version: 2.10.0"), [Met, Met, Met]),
            (config("1.35.0", "ImageVolume: 'false'", "version: 2.1.0"), [Met, Unmet, Met]),
        ] {
            assert_eq!(next(&group, Some(&config)), expected, "{config:?}");
        }
        assert_eq!(next(&group, None), [Unknown; 3]);
    }

    #[test]
    fn where_kops_does_not_choose_containerd_only_an_up_to_date_node_tells() {
        for (system, containerd) in
            [("Flatcar", ""), ("Debian", "skipInstall: true"), ("Debian", "packages: {}")]
        {
            let config = config("1.35.0", "", &format!("version: 2.1.0, {containerd}"));
            assert_eq!(next(&group(system, false), Some(&config))[2], Unmet, "{system} {containerd}");
        }
        let config = config("1.35.0", "", "version: 2.1.0, skipInstall: true");
        assert_eq!(next(&group("Debian", true), Some(&config))[2], Unknown);
    }

    #[test]
    fn the_running_the_wanted_and_the_restoring_etcd_must_all_be_there() {
        let manifest = Manifest::parse(&copying()).unwrap();
        let judged = |running: Option<&str>, in_spec| {
            let (time, etcd_version) = (Example::now(), running.map(Into::into));
            let newest = Some(Backup { name: String::new(), time, etcd_version, bytes: 1, complete: true });
            let checks = binaries(&manifest, "", &Backups { newest, ..Backups::default() }, in_spec);
            checks.iter().map(|check| check.status).collect::<Vec<_>>()
        };
        assert_eq!(judged(Some("3.6.5"), Some("v3.6.5")), [Met, Met]);
        assert_eq!(judged(Some("3.6.5"), Some("3.6.6")), [Met, Unmet]);
        assert_eq!(judged(Some("3.5.13"), None), [Met, Unmet], "a restore takes 3.5.7");
        assert_eq!(judged(None, None), [Unknown]);
    }

    #[test]
    fn only_image_volumes_with_a_need_that_is_surely_unmet_cannot_start() {
        let why = |text: String, containerd| {
            let (etcd, url) = Default::default();
            let manifests = vec![StoredManifest { etcd, url, parsed: Manifest::parse(&text), text }];
            let stored =
                StoredGroup { name: "cp0".into(), config: Some(config("1.35.0", "", containerd)), manifests };
            why_next_instance_cannot_start(&group("Ubuntu", false), &stored)
        };
        assert!(why(mounting(), "version: 1.7.28").unwrap().contains("containerd: 1.7.28"));
        assert!(why(mounting().replace("20250803", "20241012"), "").unwrap().contains("too old"));
        assert_eq!(why(mounting(), ""), None);
        assert_eq!(why(copying(), "version: 1.7.28"), None);
    }
}

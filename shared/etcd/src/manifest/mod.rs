//! etcd-manager's static pod manifest: how it provides etcd's binaries, and how to rewrite that.

mod blocks;
mod read;
mod rewrite;
mod splice;
#[cfg(test)]
pub(crate) mod tests;
mod utils;

use std::{fmt, time::Duration};

use kops_model::{duration, version::Version};
use serde::Serialize;
use serde_json::Value;
pub use utils::utils_image;

/// The first etcd-manager, by date, that looks for binaries where an image volume has them.
const FIRST_TO_FIND_VOLUMES: u64 = 20250803;

/// How a manifest provides etcd's binaries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// They are in etcd-manager's own image, as up to kOps 1.26.
    Bundled,
    /// Init containers copy them into `/opt`.
    InitContainers,
    /// Image volumes hold them.
    ImageVolumes,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bundled => "bundled",
            Self::InitContainers => "init-containers",
            Self::ImageVolumes => "image-volumes",
        })
    }
}

/// Why a manifest is not understood, or must not be rewritten.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

fn refuse<T>(why: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal(why.into()))
}

/// One etcd image, and the etcd versions that it is used for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Binary {
    /// The version in its path, such as `3.5.21`. The image's tag may say something else.
    pub version: String,
    /// The full image reference.
    pub image: String,
    /// The other versions whose paths hold the same binaries.
    pub aliases: Vec<String>,
}

/// A manifest of a layout that we know.
#[derive(Debug, Clone, PartialEq)]
pub struct Manifest {
    text: String,
    tree: Value,
    /// How it provides etcd's binaries.
    pub layout: Layout,
    /// Its etcd images, oldest first.
    pub binaries: Vec<Binary>,
}

impl Manifest {
    fn container(&self) -> &Value {
        &self.tree["spec"]["containers"][0]
    }

    /// The full image reference of the etcd-manager container.
    pub fn manager_image(&self) -> &str {
        self.container()["image"].as_str().unwrap_or_default()
    }

    /// The date that ends etcd-manager's tag, as in `v3.0.20250803`.
    pub fn manager_date(&self) -> Option<u64> {
        Version::of_image(self.manager_image())?.patch().filter(|date| *date > 20_000_000)
    }

    /// Why its etcd-manager may not find binaries in an image volume. Such a pod is Ready, and has no etcd.
    pub fn why_manager_too_old(&self) -> Option<String> {
        let needed = format!("image volumes need v3.0.{FIRST_TO_FIND_VOLUMES}, from kOps 1.33");
        match self.manager_date() {
            Some(date) if date >= FIRST_TO_FIND_VOLUMES => None,
            Some(date) => Some(format!("etcd-manager v3.0.{date} is too old: {needed}")),
            None => Some(format!("the tag of {} does not tell its age, and {needed}", self.manager_image())),
        }
    }

    /// The value of etcd-manager's `--backup-interval`, or its default.
    pub fn backup_interval(&self) -> Duration {
        let lines = ["command", "args"]
            .into_iter()
            .flat_map(|key| items(&self.container()[key]))
            .filter_map(Value::as_str);
        let value =
            lines.flat_map(str::split_whitespace).find_map(|word| word.strip_prefix("--backup-interval="));
        value.and_then(|value| duration::parse(value).ok()).unwrap_or(crate::backup::DEFAULT_INTERVAL)
    }

    /// Whether it has binaries under the path of this etcd version.
    pub fn provides(&self, version: &str) -> bool {
        let version = version.trim_start_matches('v');
        self.binaries
            .iter()
            .any(|binary| binary.version == version || binary.aliases.iter().any(|alias| alias == version))
    }

    /// The values of its containers' environment variables. Any of them may be a credential.
    pub fn environment_values(&self) -> Vec<&str> {
        let containers =
            ["containers", "initContainers"].into_iter().flat_map(|key| items(&self.tree["spec"][key]));
        containers
            .flat_map(|container| items(&container["env"]))
            .filter_map(|variable| variable["value"].as_str())
            .collect()
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The numbers in a version, so that 3.5.3 sorts before 3.5.13.
fn version_numbers(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

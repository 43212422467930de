//! Versions as people and images write them: `1.37`, `v1.37.0`, `1.37.0-beta.1`, `v1.32.3+k0s`.

use std::{fmt, str::FromStr};

use serde::{Serialize, Serializer};

/// The [numbers](Version::numbers) of the first containerd that can mount an image as a volume.
pub const CONTAINERD_FOR_IMAGE_VOLUMES: (u64, u64, u64) = (2, 1, 0);

/// A version, whose patch may have been left out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Version {
    full: semver::Version,
    has_patch: bool,
}

impl Version {
    /// Version 1.`minor`, with no patch named.
    pub fn one(minor: u64) -> Self {
        Self { full: semver::Version::new(1, minor, 0), has_patch: false }
    }

    /// The version in an image's tag, if it has one. A digest is ignored.
    pub fn of_image(image: &str) -> Option<Self> {
        // Kubernetes writes the `+` of a build as `_` in a tag.
        split_image(image).1?.replace('_', "+").parse().ok()
    }

    /// The version of a package. Distributions add suffixes such as `~ds1`, which are dropped.
    pub fn of_package(text: &str) -> Option<Self> {
        text.trim_start_matches('v').split(|c: char| c != '.' && !c.is_ascii_digit()).next()?.parse().ok()
    }

    /// The 1 of 1.30.2.
    pub fn major(&self) -> u64 {
        self.full.major
    }

    /// The 30 of 1.30.2.
    pub fn minor(&self) -> u64 {
        self.full.minor
    }

    /// The 2 of 1.30.2, if it was given.
    pub fn patch(&self) -> Option<u64> {
        self.has_patch.then_some(self.full.patch)
    }

    /// Its three numbers, for comparing. Suffixes are left out, since a vendor's would sort as a pre-release.
    pub fn numbers(&self) -> (u64, u64, u64) {
        (self.full.major, self.full.minor, self.full.patch)
    }

    /// Whether it certainly precedes `other`. A version with no patch stands for any of its patches.
    pub fn precedes(&self, other: &Self) -> bool {
        if self.has_patch && other.has_patch {
            return self.full.cmp_precedence(&other.full).is_lt();
        }
        (self.major(), self.minor()) < (other.major(), other.minor())
    }
}

/// An image's name and tag, without its digest.
pub fn split_image(image: &str) -> (&str, Option<&str>) {
    let image = image.split('@').next().unwrap_or(image);
    match image.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (image, None),
    }
}

impl FromStr for Version {
    type Err = String;

    /// A spec may give a build's URL in place of a version. The version is then its last part.
    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.trim().trim_end_matches('/').rsplit('/').next().unwrap_or(text);
        let bare = bare.strip_prefix(['v', 'V']).unwrap_or(bare);
        let (numbers, suffix) = bare.split_at(bare.find(['-', '+']).unwrap_or(bare.len()));
        let has_patch = numbers.matches('.').count() > 1;
        let padded = format!("{numbers}{}{suffix}", if has_patch { "" } else { ".0" });
        match padded.parse::<semver::Version>() {
            Ok(full) if full.minor <= u32::MAX.into() => Ok(Self { full, has_patch }),
            _ => Err(format!("{text:?} is not a version such as 1.37 or v1.37.0")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_patch { self.full.fmt(f) } else { write!(f, "{}.{}", self.major(), self.minor()) }
    }
}

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(text: &str) -> Version {
        text.parse().unwrap()
    }

    #[test]
    fn every_usual_spelling_is_read() {
        for text in ["1.30", "v1.30.0", "1.30.0-beta.1", "v1.30.0+k0s", "https://dl.example/ci/v1.30.0/"] {
            assert_eq!(version(text).numbers(), (1, 30, 0), "{text}");
        }
        for text in ["", "1", "latest", "1.x", "1.2.3.4"] {
            assert!(text.parse::<Version>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_missing_patch_stands_for_any() {
        assert!(!version("1.30").precedes(&version("1.30.4")));
        assert!(version("1.30.0-beta.1").precedes(&version("1.30.0")));
        assert!(version("1.9").precedes(&version("1.10.0")));
    }

    #[test]
    fn a_registry_port_and_a_digest_are_not_the_tag() {
        assert_eq!(Version::of_image("host:5000/kube-proxy:v1.32.1@sha256:ab"), Some(version("1.32.1")));
        assert_eq!(Version::of_image("host:5000/kube-proxy@sha256:ab"), None);
    }
}

//! Recognizes the operating system in an image's name or from a Node's `osImage`.

use std::collections::BTreeSet;

use crate::{context::Upgrade, field::Field, hit::Hit};

/// An operating system, with its major version. Ubuntu's is its year and month, such as 2204.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum System {
    AmazonLinux(u32),
    CentOs(u32),
    ContainerOs,
    CoreOs,
    Debian(u32),
    Flatcar,
    Rhel(u32),
    Ubuntu(u32),
    /// A system that no rule is about.
    Other,
}

/// Words that identify a system by themselves. The first match wins, so Fedora CoreOS is not taken for CoreOS.
const KEYWORDS: [(&str, System); 21] = [
    ("xenial", System::Ubuntu(1604)),
    ("bionic", System::Ubuntu(1804)),
    ("focal", System::Ubuntu(2004)),
    ("jammy", System::Ubuntu(2204)),
    ("noble", System::Ubuntu(2404)),
    ("resolute", System::Ubuntu(2604)),
    ("jessie", System::Debian(8)),
    ("stretch", System::Debian(9)),
    ("buster", System::Debian(10)),
    ("bullseye", System::Debian(11)),
    ("bookworm", System::Debian(12)),
    ("trixie", System::Debian(13)),
    ("amzn2", System::AmazonLinux(2)),
    ("al2023", System::AmazonLinux(2023)),
    ("flatcar", System::Flatcar),
    ("fedora", System::Other),
    ("coreos", System::CoreOs),
    ("cos", System::ContainerOs),
    ("rocky", System::Other),
    ("almalinux", System::Other),
    ("windows", System::Other),
];

/// The kOps minors that end the support of a system.
#[derive(Debug, Clone, Copy)]
pub(super) struct EndOfSupport {
    pub(super) deprecated_in: u64,
    pub(super) removed_in: u64,
}

/// The kOps minors that remove any system.
pub(super) const REMOVALS: [u64; 4] = [18, 23, 28, 36];

impl System {
    /// The system in an image name or an `osImage`. `None` unless both its family and its version are clear.
    pub(super) fn parse(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase().replace("red hat", "rhel").replace("container-optimized", "cos");
        let words: Vec<_> =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        if let Some((_, os)) = KEYWORDS.iter().find(|(keyword, _)| words.contains(keyword)) {
            return Some(*os);
        }
        match numbers_after(&words, "ubuntu")[..] {
            [year @ 14..100, month @ (4 | 10), ..] => return Some(Self::Ubuntu(year * 100 + month)),
            [version @ 1404..10_000, ..] if matches!(version % 100, 4 | 10) => {
                return Some(Self::Ubuntu(version));
            }
            _ => {}
        }
        if name.starts_with("amazon linux")
            && let Some(&version) = numbers_after(&words, "amazon").first()
        {
            return Some(Self::AmazonLinux(version));
        }
        // A number outside this range is a date or a build number, and not a major version.
        let major = |family| numbers_after(&words, family).first().copied().filter(|n| (6..20).contains(n));
        major("debian")
            .map(Self::Debian)
            .or(major("centos").map(Self::CentOs))
            .or(major("rhel").map(Self::Rhel))
    }

    /// `None` if kOps has announced no end for this system.
    pub(super) fn end_of_support(self) -> Option<EndOfSupport> {
        let (deprecated_in, removed_in) = match self {
            Self::CoreOs | Self::Debian(..=8) => (17, 18),
            Self::Ubuntu(..=1604) => (17, 23),
            Self::CentOs(..=8) | Self::Rhel(..=7) | Self::Debian(9) => (21, 23),
            Self::Ubuntu(1804) => (21, 28),
            Self::AmazonLinux(2) | Self::Ubuntu(2004) | Self::Debian(10) => (35, 36),
            _ => return None,
        };
        Some(EndOfSupport { deprecated_in, removed_in })
    }
}

/// The numbers from the word that starts with `family` on. The version comes first, and dates follow it.
fn numbers_after(words: &[&str], family: &str) -> Vec<u32> {
    let rest = words.iter().skip_while(|word| !word.starts_with(family));
    rest.filter_map(|word| word.trim_start_matches(family).parse().ok()).collect()
}

/// The systems of an InstanceGroup, each with a hit on the place that names it.
///
/// The image's name decides, because that is what new instances will run. If the name says nothing, or
/// is not known, the group's Nodes are asked. The list is empty if there are none.
pub(super) fn of_group(upgrade: &Upgrade, group: &Field) -> Vec<(System, Hit)> {
    let name = group.at("metadata.name").text();
    if let Some(os) = System::parse(&upgrade.image_of(&group.key("spec"))) {
        return vec![(os, upgrade.image_hit(&group.key("spec")))];
    }
    let os_images: BTreeSet<_> = upgrade
        .live
        .nodes_of(&name)
        .map(|node| &node.info.os_image)
        .filter(|text| !text.is_empty())
        .collect();
    let hit = |text| Hit::new(format!("InstanceGroup/{name} osImage"), text);
    os_images.into_iter().map(|text| (System::parse(text).unwrap_or(System::Other), hit(text))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_and_nodes_are_told_apart_by_system_and_version() {
        for (name, os) in [
            (
                "099720109477/ubuntu/images/hvm-ssd/ubuntu-focal-20.04-amd64-server-20210720",
                System::Ubuntu(2004),
            ),
            ("ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current", System::Ubuntu(2404)),
            ("Canonical:UbuntuServer:18.04-LTS:latest", System::Ubuntu(1804)),
            ("ubuntu-os-cloud/ubuntu-2204-lts", System::Ubuntu(2204)),
            ("Ubuntu 20.04.6 LTS", System::Ubuntu(2004)),
            ("136693071363/debian-10-amd64-20210208-542", System::Debian(10)),
            ("kope.io/k8s-1.14-debian-stretch-amd64-hvm-ebs-2019-08-16", System::Debian(9)),
            ("amazon/amzn2-ami-kernel-5.10-hvm-2.0", System::AmazonLinux(2)),
            ("Amazon Linux 2", System::AmazonLinux(2)),
            ("Amazon Linux 2023.6.20250115", System::AmazonLinux(2023)),
            ("309956199498/RHEL-8.4.0_HVM-20210504", System::Rhel(8)),
            ("Red Hat Enterprise Linux 9.4 (Plow)", System::Rhel(9)),
            ("CentOS Stream 9", System::CentOs(9)),
            ("Container Linux by CoreOS 2512.3.0", System::CoreOs),
            ("Flatcar Container Linux by Kinvolk 3975.2.0", System::Flatcar),
            ("Container-Optimized OS from Google", System::ContainerOs),
        ] {
            assert_eq!(System::parse(name), Some(os), "{name}");
            assert!(os.end_of_support().is_none_or(|end| REMOVALS.contains(&end.removed_in)));
        }
        for name in ["ami-0123456789abcdef0", "corp/ubuntu-base-20240110", "corp/debian-2024-10-01", ""] {
            assert_eq!(System::parse(name), None, "{name}");
        }
    }
}

//! The disk that every machine boots from. It is unpacked from Debian's packages into the cache.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::images;
use crate::tools::{self, run};

pub(super) const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const MIRROR: &str = "http://deb.debian.org/debian";
/// Raise the number when the packages or the images change.
const NAME: &str = "node-disk-1";

/// The system, from a stable release. Its containerd is 1.7, which has no image volumes.
const SYSTEM: (&str, &str) = (
    "trixie",
    "bash busybox-static containerd coreutils dash findutils grep gzip iproute2 mount nftables \
     openssh-server procps runc sed sudo systemd util-linux etcd-server",
);
/// What no stable release has yet. These are unpacked under [`NEW`], without their dependencies.
const NEWER: (&str, &str) = ("forky", "containerd containernetworking-plugins");
const NEW: &str = "opt/new";

/// Folders of the disk.
pub(super) const CONTAINERD_1: &str = "/usr/bin";
pub(super) const CONTAINERD_2: &str = "/opt/new/usr/bin";
pub(super) const CNI_PLUGINS: &str = "/opt/new/usr/lib/cni";

pub(super) fn is_installed() -> bool {
    tools::is_installed(NAME)
}

/// The disk's folder. On first use this fetches it, and changes nothing outside the cache.
pub fn install() -> Result<PathBuf> {
    let installed = tools::install_once(NAME, |dir| {
        let (disk, downloads) = (dir.join("root"), dir.join("downloads"));
        for folder in ["bin", "sbin", "lib", "lib64"] {
            fs::create_dir_all(disk.join("usr").join(folder))?;
            symlink(format!("usr/{folder}"), disk.join(folder))?;
        }
        unpack(SYSTEM, &["install", "--download-only", "--no-install-recommends"], &downloads, &disk)?;
        unpack(NEWER, &["download"], &downloads, &disk.join(NEW))?;
        fs::remove_dir_all(downloads)?;
        // Debian's testing release moves on, so the versions are checked and not pinned.
        let (old, new) = (containerd_version(&disk, CONTAINERD_1)?, containerd_version(&disk, CONTAINERD_2)?);
        ensure!(
            old < (2, 1) && new >= (2, 1),
            "need containerd before and after 2.1, got {old:?} and {new:?}"
        );
        images::build(&disk)
    });
    Ok(installed?.join("root"))
}

/// Has apt fetch and verify packages, with a configuration of its own, and unpacks them into `target`.
fn unpack((suite, packages): (&str, &str), verb: &[&str], downloads: &Path, target: &Path) -> Result<()> {
    let dir = downloads.join(suite);
    let archives = dir.join("archives");
    for folder in [archives.join("partial"), dir.join("lists/partial"), dir.join("empty"), target.into()] {
        fs::create_dir_all(folder)?;
    }
    fs::write(dir.join("status"), "")?;
    // The index of Debian testing expires in a week, and a mirror may be further behind. Its signature
    // is still checked.
    let age = if suite == NEWER.0 { " check-valid-until=no" } else { "" };
    let source = format!("deb [arch=amd64 signed-by={KEYRING}{age}] {MIRROR} {suite} main\n");
    fs::write(dir.join("sources.list"), source)?;
    // This file is read first, so the host's hooks, pins and lists of packages are left alone.
    let at = dir.display();
    let settings = format!(
        "Dir::State \"{at}\"; Dir::State::status \"{at}/status\"; Dir::Cache \"{at}\"; Dir::Log \"{at}\";\n\
         Dir::Etc::sourcelist \"{at}/sources.list\"; Dir::Etc::sourceparts \"{at}/empty\";\n\
         Dir::Etc::parts \"{at}/empty\"; Dir::Etc::preferences \"{at}/none\";\n\
         Dir::Etc::preferencesparts \"{at}/empty\"; Acquire::Languages \"none\"; Acquire::Retries \"3\";\n\
         APT::Sandbox::User \"root\"; APT::Update::Error-Mode \"any\"; APT::Get::Assume-Yes \"true\";\n"
    );
    fs::write(dir.join("apt.conf"), settings)?;
    let apt = |args: &[&str]| {
        let mut command = Command::new("apt-get");
        command.env("APT_CONFIG", dir.join("apt.conf")).current_dir(&archives).args(args);
        run(command)
    };
    apt(&["update"])?;
    apt(&[verb, &packages.split_whitespace().collect::<Vec<_>>()].concat())?;
    for entry in fs::read_dir(&archives)? {
        let package = entry?.path();
        if package.extension().is_some_and(|extension| extension == "deb") {
            let mut dpkg = Command::new("dpkg-deb");
            dpkg.arg("--extract").arg(package).arg(target);
            run(dpkg)?;
        }
    }
    Ok(())
}

/// The major and minor version.
fn containerd_version(disk: &Path, folder: &str) -> Result<(u32, u32)> {
    let output =
        Command::new("chroot").arg(disk).arg(format!("{folder}/containerd")).arg("--version").output()?;
    let said = String::from_utf8_lossy(&output.stdout);
    let version = said.split(' ').nth(2).unwrap_or_default().trim_start_matches('v');
    let mut numbers = version.split('.').map_while(|number| number.parse().ok());
    numbers.next().zip(numbers.next()).with_context(|| {
        format!("{folder}/containerd does not run: {said}{}", String::from_utf8_lossy(&output.stderr))
    })
}

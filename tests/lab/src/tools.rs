//! Finds the programs that the lab runs, and installs pinned versions on first use, without root.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The version of Kubernetes that the lab installs, and that its specs and Nodes report.
pub const KUBERNETES_VERSION: &str = "1.34.3";
const ETCD_VERSION: &str = "3.4.16";
const MOTO_VERSION: &str = "5.2.7";
const OPENSSH_VERSION: &str = "10.5p1";
const MARKER: &str = ".installed";
const RATTLER: &str = "py-rattler==0.30.0";

const RATTLER_SCRIPT: &str = "\
import asyncio, os, pathlib, sys
import rattler

async def main(prefix: str, cache: pathlib.Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ['conda-forge'], specs,
        gateway=rattler.Gateway(cache_dir=cache / 'index'),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / 'packages', show_progress=False)

asyncio.run(main(sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3:]))
# Rattler's threads can crash an interpreter that is shutting down.
os._exit(0)
";

/// The folder with etcd, kubectl and the Kubernetes servers: `KUBEBUILDER_ASSETS`, else our own copy.
///
/// Fails if they are absent and cannot be installed from conda-forge.
pub fn kubernetes() -> Result<PathBuf> {
    if let Some(assets) = env::var_os("KUBEBUILDER_ASSETS").filter(|assets| !assets.is_empty()) {
        return Ok(std::path::absolute(assets)?);
    }
    let specs = [
        format!("kubernetes-server={KUBERNETES_VERSION}"),
        format!("kubernetes-client={KUBERNETES_VERSION}"),
        format!("etcd={ETCD_VERSION}"),
    ];
    let name = format!("kubernetes-{KUBERNETES_VERSION}-etcd-{ETCD_VERSION}");
    Ok(install_once(&name, |prefix| conda_install(prefix, &specs))?.join("bin"))
}

/// The folder with zsh and fish. Fails if they are absent and cannot be installed from conda-forge.
pub fn shells() -> Result<PathBuf> {
    let specs = ["zsh=5.9".to_owned(), "fish=4".to_owned()];
    Ok(install_once("zsh-5.9-fish-4", |prefix| conda_install(prefix, &specs))?.join("bin"))
}

/// A Python that has moto's server. Fails if it is absent and cannot be installed from PyPI.
pub fn moto_python() -> Result<PathBuf> {
    let requirement = format!("moto[server]=={MOTO_VERSION}");
    Ok(install_once(&format!("moto-{MOTO_VERSION}"), |dir| venv(dir, &[&requirement]))?.join("bin/python"))
}

/// A Python that has the clients of three clouds, an emulator of Cloud Storage, Keystone and Swift. Fails if
/// it is absent and cannot be installed from PyPI.
pub fn vendors_python() -> Result<PathBuf> {
    let requirements = [
        "google-api-python-client==2.204.1",
        "gcp-storage-emulator==2026.7.19",
        "hcloud==2.27.0",
        "openstacksdk==4.27.0",
        "keystone==30.0.0",
        "keystonemiddleware==14.0.0",
        "swift==2.38.3",
    ];
    Ok(install_once("vendors-1", |dir| venv(dir, &requirements))?.join("bin/python"))
}

/// The prefix of an OpenSSH with its server: `/usr`, else our own copy from conda-forge.
pub(crate) fn openssh() -> Result<PathBuf> {
    if Path::new("/usr/sbin/sshd").exists() {
        return Ok("/usr".into());
    }
    // The wrapper stands in for the account that sshd needs when it runs as root.
    let wrapper = cfg!(target_os = "linux").then(|| "nss_wrapper=1.1.16".to_owned());
    let specs: Vec<_> = wrapper.into_iter().chain([format!("openssh={OPENSSH_VERSION}")]).collect();
    install_once(&format!("openssh-{OPENSSH_VERSION}"), |prefix| conda_install(prefix, &specs))
}

fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("kops-plugins"))
}

/// An environment contains its own path, so it cannot be built elsewhere and renamed. A marker file is written
/// last instead. A folder without the marker is left from an interrupted install.
pub(crate) fn install_once(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache()?;
    let dir = cache.join(name);
    let marker = dir.join(MARKER);
    if marker.exists() {
        return Ok(dir);
    }
    fs::create_dir_all(&cache)?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !marker.exists() {
        eprintln!("Installing {name} into {}", cache.display());
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        install(&dir).with_context(|| format!("could not install {name}"))?;
        File::create(marker)?;
    }
    Ok(dir)
}

pub(crate) fn is_installed(name: &str) -> bool {
    cache().is_ok_and(|cache| cache.join(name).join(MARKER).exists())
}

pub(crate) fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).is_file())
}

fn conda_install(prefix: &Path, specs: &[String]) -> Result<()> {
    let work = tempfile::tempdir_in(cache()?)?;
    if is_on_path("micromamba") {
        let mut micromamba = Command::new("micromamba");
        micromamba.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
        micromamba.arg("--root-prefix").arg(work.path()).arg("--prefix").arg(prefix).args(specs);
        return run(micromamba);
    }
    venv(&work.path().join("venv"), &[RATTLER])?;
    let mut python = Command::new(work.path().join("venv/bin/python"));
    python.args(["-c", RATTLER_SCRIPT]).arg(prefix).arg(work.path()).args(specs);
    run(python)
}

fn venv(dir: &Path, requirements: &[&str]) -> Result<()> {
    let mut create = Command::new("python3");
    create.args(["-m", "venv"]).arg(dir);
    run(create)?;
    let mut pip = Command::new(dir.join("bin/python"));
    pip.args(["-m", "pip", "install", "--quiet"]).args(requirements);
    run(pip)
}

pub(crate) fn run(mut command: Command) -> Result<()> {
    let program = PathBuf::from(command.get_program());
    let output = command.output().with_context(|| format!("could not run {}", program.display()))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} ended with {}: {said}", program.display(), output.status);
    Ok(())
}

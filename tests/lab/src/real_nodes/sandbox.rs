//! Runs a program in namespaces of its own, which have no route out and vanish with it.

use std::path::Path;
use std::pin::pin;
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use super::{GATEWAY, disk};
use crate::tools::is_on_path;

const SCRIPT: &str = concat!(include_str!("cgroups.sh"), include_str!("sandbox.sh"));
/// The bridge that the sandbox gives the machines.
const BRIDGE: &str = "lab-vpc";

/// What this machine lacks for real nodes.
pub fn missing() -> Vec<String> {
    let mut missing = Vec::new();
    let mut need = |is_there: bool, what: &str| missing.extend((!is_there).then(|| what.to_owned()));
    need(cfg!(all(target_os = "linux", target_arch = "x86_64")), "Linux on x86-64");
    for program in ["unshare", "nsenter", "setpriv", "pivot_root", "mount", "chroot", "ssh", "ssh-keygen"] {
        need(is_on_path(program), &format!("the program {program}"));
    }
    if !disk::is_installed() {
        need(is_on_path("apt-get") && is_on_path("dpkg-deb"), "apt-get and dpkg-deb, to fetch containerd");
        need(Path::new(disk::KEYRING).exists(), "the package debian-archive-keyring");
    }
    let in_namespaces = |script: &str| {
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--net", "--pid", "--cgroup", "--fork", "sh", "-ec", script]);
        unshare.output().is_ok_and(|output| output.status.success())
    };
    if !in_namespaces("true") {
        need(false, "root, with the right to create namespaces");
        return missing;
    }
    let overlay = "mount --no-mtab -t tmpfs t /tmp; cd /tmp; mkdir l u w o; \
                   mount --no-mtab -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay o";
    need(in_namespaces(overlay), "the overlay file system");
    let mut cgroups = Command::new("sh");
    cgroups.args(["-c", concat!(include_str!("cgroups.sh"), "\nmissing_cgroups")]);
    let said = cgroups.output().map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    missing.extend(said.unwrap_or_default().lines().map(String::from));
    missing
}

/// Runs `program` in a new sandbox, and returns its output once nothing is left of it. After Ctrl-C that
/// holds too, and the status is 130. If this process is killed, the sandbox still cleans up.
pub async fn run(program: &Path, args: &[&str]) -> Result<Output> {
    let mut command = tokio::process::Command::new("setpriv");
    command.args(["--pdeathsig", "TERM", "sh", "-c", SCRIPT, "sandbox", "outside"]).arg(program).args(args);
    command.env("LAB_SCRIPT", SCRIPT).env("LAB_DISK", disk::install()?).env("LAB_BRIDGE", BRIDGE);
    command.env("LAB_GATEWAY", GATEWAY.to_string());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // In a process group of its own, the script outlives a SIGKILL to ours, and can clean up.
    command.process_group(0);

    let mut interrupts = signal(SignalKind::interrupt())?;
    let script = command.spawn().context("could not start the sandbox")?;
    let pid = script.id().context("the sandbox has no process")?;
    let mut output = pin!(script.wait_with_output());
    tokio::select! {
        output = &mut output => return Ok(output?),
        _ = interrupts.recv() => {}
    }
    // This fails only if the script has just ended.
    _ = Command::new("sh").args(["-c", &format!("kill -TERM {pid}")]).output();
    Ok(output.await?)
}

/// Whether this process runs in a sandbox: its only routes lead to the sandbox's bridge.
pub fn is_inside() -> bool {
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let mut devices = routes.lines().skip(1).map(|route| route.split('\t').next()).peekable();
    env::var_os("LAB_BRIDGE").is_some() && devices.peek().is_some() && devices.all(|it| it == Some(BRIDGE))
}

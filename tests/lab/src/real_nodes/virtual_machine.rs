//! One running machine.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, ensure};

use super::node_config::{NodeConfig, host_number, pod_range};
use crate::process::Server;
use crate::{Locked, Machine, tools};

const SCRIPT: &str = concat!(include_str!("cgroups.sh"), include_str!("power-on.sh"));

pub(super) struct VirtualMachine {
    /// Holds the namespaces. The machine's first process dies with it.
    holder: Mutex<Server>,
    pid: u32,
    /// Removes the machine's end of the network.
    unplug: Mutex<Option<Command>>,
}

impl VirtualMachine {
    /// Returns at once, while the machine boots in `dir`.
    pub fn boot(machine: &Machine, config: &NodeConfig, dir: &Path) -> Result<Self> {
        for (path, content) in config.files(machine)? {
            let path = if path.starts_with("var/") { dir.join(path) } else { dir.join("disk").join(path) };
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, content)?;
        }
        let cable = format!("node{}", host_number(machine)?);
        let mut power_on = Command::new("sh");
        power_on.args(["-c", SCRIPT, "power-on", "start"]).current_dir(dir).env("LAB_SCRIPT", SCRIPT);
        power_on.env("NAME", &machine.id).env("ADDRESS", &machine.address).env("CABLE", &cable);
        power_on.env("POD_RANGE", pod_range(machine)?).env("KUBERNETES", tools::kubernetes()?);
        let holder = Server::start(power_on, dir.join("console.log"))?;
        let mut unplug = Command::new("chroot");
        unplug.arg(super::install()?).args(["ip", "link", "delete", &cable]);
        Ok(Self { pid: holder.id(), holder: Mutex::new(holder), unplug: Mutex::new(Some(unplug)) })
    }

    pub fn ensure_running(&self) -> Result<()> {
        self.holder.locked().ensure_running()
    }

    /// The network goes first. Otherwise the kernel would close each connection politely as its process died.
    pub fn cut_power(&self) {
        if let Some(Err(error)) = self.unplug.locked().take().map(tools::run) {
            eprintln!("lab: could not unplug a machine: {error:#}");
        }
        self.holder.locked().kill();
    }

    /// Its containers keep running.
    pub fn set_kubelet_dead(&self, dead: bool) -> Result<()> {
        let kill = "touch /run/kubelet.stopped; kill -KILL $(cat /run/kubelet.pid)";
        self.run(if dead { kill } else { "rm /run/kubelet.stopped" }).map(drop)
    }

    pub fn run(&self, script: &str) -> Result<String> {
        let pid = self.pid;
        let mut nsenter = Command::new("nsenter");
        nsenter.args([format!("--target={pid}"), format!("--pid=/proc/{pid}/ns/pid_for_children")]);
        nsenter.args(["--mount", "--net", "--uts", "--ipc", "--cgroup", "/bin/sh", "-ec"]);
        // While it boots, the namespace still shows the host's files.
        let output = nsenter.arg(format!("test -f /sbin/lab-init; {script}")).output()?;
        ensure!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Moves the calling thread, and those that it starts, into the machine's network.
    #[allow(unsafe_code)]
    pub fn enter_network(&self) -> Result<()> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.pid))?;
        // SAFETY: the call only reads a descriptor, which stays open until it returns.
        #[cfg(target_os = "linux")]
        let entered = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) } == 0;
        #[cfg(not(target_os = "linux"))]
        let entered = namespace.as_raw_fd() < 0;
        ensure!(entered, "could not enter the machine's network: {}", std::io::Error::last_os_error());
        Ok(())
    }
}

//! The dump of nodes over SSH: many slow nodes, and one huge log.

use std::{
    fs::{self, File},
    io::Write,
};

use anyhow::{Result, ensure};
use kops_lab::{Lab, Sshd};

use crate::{
    measure::{MIB, Tool},
    report::{Report, Unit},
};

const NODES: usize = 100;
const LOG_BYTES: u64 = 1 << 30;

pub fn run(report: &mut Report) -> Result<()> {
    let lab = Lab::builder().workers("nodes", NODES - 1).frozen(1).start();
    let (sshd, dir) = (Sshd::start(), lab.home().join("bundle"));
    sshd.put("/etc/hosts", "127.0.0.1 localhost\n");
    sshd.put("/tools/systemctl", "kubelet.service loaded active running\n");
    sshd.put("/tools/journalctl", "started\n");
    let config = sshd.client_config(&[]);
    // With --strict, a run that missed a node fails instead of looking fast.
    let mut measure = |run: &str, args: &str| {
        _ = fs::remove_dir_all(&dir);
        let [dir, config, key] = [&dir, &config, &sshd.key()].map(|path| path.display().to_string());
        let line = format!(
            "toolbox dump --strict --cloud-resources=false --dir {dir} --ssh-config {config} --private-key {key}{args}"
        );
        Tool::Ours.measure(&lab, &line).inspect(|cost| report.cost(run, *cost))
    };

    sshd.put("/delay", "2");
    let parallel = measure(&format!("dump, {NODES} nodes of 2 s"), "")?;
    let serial = measure(&format!("dump, {NODES} nodes of 2 s, --parallel 1"), " --parallel 1")?;

    sshd.put("/delay", "0");
    let line = |n| {
        format!(
            "I0101 00:00:00.{n:06} 1 httplog.go:132] \"HTTP\" verb=\"GET\" URI=\"/api/v1/pods/web-{n}\" resp=200\n"
        )
    };
    let block = (0..10_000).map(line).collect::<String>() + "login password=example\n";
    let mut log = File::create(sshd.path("/var/log/kube-apiserver.log"))?;
    (0..LOG_BYTES.div_ceil(block.len() as u64)).try_for_each(|_| log.write_all(block.as_bytes()))?;
    let huge = measure("dump, a log of 1 GiB", " --max-nodes 0 --max-file-size 0 --node-dump-timeout 20m")?;
    let saved = dir.join(&lab.instances("control-plane-us-east-1a")[0]).join("kube-apiserver.log");
    ensure!(fs::metadata(saved)?.len() >= LOG_BYTES, "the log was not saved whole");

    report.target(
        "dump of nodes, against --parallel 1",
        Unit::Times,
        parallel.wall / serial.wall,
        1.0 / 15.0,
    );
    report.target("dump of a 1 GiB log, memory", Unit::Memory, huge.memory, 100.0 * MIB);
    Ok(())
}

//! The dump of every Kubernetes resource and pod log, on a frozen cluster of 1,000 workers.

use std::fs;

use anyhow::{Result, ensure};
use kops_lab::{Lab, Object};
use serde_json::Value;

use crate::{
    measure::{MIB, Tool},
    report::{Report, Unit},
};

const PODS: usize = 30_000;

pub fn run(report: &mut Report) -> Result<()> {
    let builder = Lab::builder().control_plane(3).frozen(PODS / 1000);
    let lab = (0..10).fold(builder, |lab, n| lab.workers(&format!("nodes-{n}"), 100)).start();
    let log = "I0101 00:00:00.000000 1 server.go:42] served GET /healthz in 2ms\n".repeat(30);
    lab.front().play_kubelets(move |_| (200, log.clone()));
    let (config, folder) = (lab.no_ssh(), lab.home().join("dump"));
    let (config, dir) = (config.display(), folder.display());
    let line = format!("toolbox dump --k8s-resources --max-nodes 0 --ssh-config {config} --dir {dir}");
    let cost = Tool::Ours.measure(&lab, &line)?;

    // A partial dump exits 0 too, and would look faster than a complete one.
    let index: Value = serde_json::from_slice(&fs::read(folder.join("index.json"))?)?;
    let ours = || index["items"].each().filter(|item| item["path"].text().starts_with("cluster-info"));
    let gap = ours().find(|item| item["status"] != "ok");
    ensure!(gap.is_none() && ours().count() > PODS, "the dump is not whole: {gap:?}");
    report.cost("Dump of resources and pod logs, 1,000 workers", cost);
    report.target("Dump of resources, 1,000 workers: memory", Unit::Memory, cost.memory, 100.0 * MIB);
    Ok(())
}

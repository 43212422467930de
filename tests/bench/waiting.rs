//! What a roll costs while it waits for a boot, on a large cluster in which unrelated pods change.

use std::{
    fs,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kops_lab::{Lab, Object};
use serde_json::json;

use crate::measure::plugin_path;

const CHANGES_PER_SECOND: u32 = 20;
const WINDOW: Duration = Duration::from_secs(30);
/// Linux counts CPU time in these.
const TICK: f64 = 0.01;

/// The share of a core that the roll takes. Nothing joins a frozen cluster, so it waits for its canary.
pub fn measure(lab: &Lab, group: &str, other_group: &str) -> Result<f64> {
    lab.outdate(group);
    let pods = lab.pods_on(&lab.instances(other_group)[0]);
    let mut command = Command::new(plugin_path("rolling-update"));
    command.arg("--yes").env_clear().envs(lab.env()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut roll = kops_lab::spawn(command)?;
    let has_surged =
        || lab.aws().with(|world| world.calls.iter().any(|call| call.action == "DetachInstances"));
    lab.wait_until("the roll launches its canary", Lab::TIMEOUT, has_surged);
    sleep(Duration::from_secs(5));

    let (began, before) = (Instant::now(), cpu_seconds(roll.id())?);
    for (pod, count) in pods.iter().cycle().zip(1..).take_while(|_| began.elapsed() < WINDOW) {
        let path = format!("/api/v1/namespaces/{}/pods/{}", pod.namespace(), pod.name());
        lab.patch(&path, json!({"metadata": {"labels": {"change": count.to_string()}}}));
        sleep((Duration::from_secs(1) * count / CHANGES_PER_SECOND).saturating_sub(began.elapsed()));
    }
    let share = (cpu_seconds(roll.id())? - before) / began.elapsed().as_secs_f64();
    ensure!(roll.try_wait()?.is_none(), "the roll ended while it should have waited");
    roll.kill()?;
    roll.wait()?;
    Ok(share)
}

fn cpu_seconds(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).context("this scenario needs Linux")?;
    let (_, fields) = stat.rsplit_once(')').context("the process has no name")?;
    let ticks = fields.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
    Ok(ticks.sum::<Result<f64, _>>()? * TICK)
}

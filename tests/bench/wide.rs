//! One large group with a wide surge: without a load balancer, behind one, and by the floor.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use kops_lab::{EventKind, Lab, Object};

use crate::{
    floor,
    measure::{Cost, Tool},
    report::{Report, Unit},
    roll::{deploy_apps, with_reference_timing},
};

const GROUP: &str = "nodes";
const SIZE: usize = 12;
const DEREGISTRATION_DELAY: Duration = Duration::from_secs(30);
const ROLL: &str = "rolling-update cluster --yes --max-surge 100% --max-draining 1";

pub fn run(report: &mut Report) -> Result<()> {
    let [plain, balanced, for_floor] = [false, true, false].map(cluster);
    let (ours, ours_balanced, floor) = thread::scope(|scope| {
        let rolls = [&plain, &balanced].map(|lab| scope.spawn(move || roll(lab)));
        let began = Instant::now();
        floor::roll_wide(&for_floor, GROUP);
        let floor = Cost { wall: began.elapsed().as_secs_f64(), ..Cost::default() };
        let [ours, ours_balanced] = rolls.map(|roll| roll.join().map_err(|_| anyhow!("a roll panicked"))?);
        anyhow::Ok((ours?, ours_balanced?, floor))
    })?;
    report.cost("Wide floor", floor);
    report.target("Wide surge: time against the floor", Unit::Times, ours.0.wall / floor.wall, 1.10);
    let (added, two_delays) = (ours_balanced.0.wall - ours.0.wall, 2.0 * DEREGISTRATION_DELAY.as_secs_f64());
    report.target("Wide surge: time that the load balancer adds", Unit::Seconds, added, two_delays);
    for (what, (cost, harm)) in [("Wide surge", ours), ("Wide surge, load balancer", ours_balanced)] {
        harm.iter().for_each(|harm| eprintln!("{what}: {harm}"));
        report.cost(what, cost);
        report.target(
            &format!("{what}: harm, leftovers and second moves"),
            Unit::Count,
            harm.len() as f64,
            0.0,
        );
    }
    Ok(())
}

fn cluster(has_balancer: bool) -> Lab {
    let builder = with_reference_timing().workers(GROUP, SIZE);
    let lab = if has_balancer { builder.target_group(GROUP, DEREGISTRATION_DELAY) } else { builder }.start();
    deploy_apps(&lab);
    lab.outdate(GROUP);
    lab
}

/// The recorder's violations include a second missing target, and an eviction from a node that gets traffic.
fn roll(lab: &Lab) -> Result<(Cost, Vec<String>)> {
    let pods = lab.list("/api/v1/pods");
    let cost = Tool::Ours.measure(lab, ROLL)?;
    let is_successor =
        |name: &str| pods.iter().all(|pod| format!("{}/{}", pod.namespace(), pod.name()) != name);
    let moved_twice = lab.recorder().timeline().into_iter().filter_map(|event| match event.kind {
        EventKind::PodLeaving(name) if is_successor(&name) => Some(format!("{name} was moved again")),
        _ => None,
    });
    Ok((cost, [lab.recorder().violations(), lab.recorder().leftovers(), moved_twice.collect()].concat()))
}

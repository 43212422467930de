//! The reference roll, by the plugin, by the floor and by the peer. They mostly sleep, so all run at
//! once, each in a lab of its own.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use kops_lab::{Budget, Builder, EventKind, Lab, Timing};

use crate::{
    floor,
    measure::{Cost, Tool},
    report::{Report, Unit},
};

/// Two of our rolls, two floors and the peer.
pub const MAX_LABS: usize = 5;
const CONTROL_PLANE: [&str; 3] =
    ["control-plane-us-east-1a", "control-plane-us-east-1b", "control-plane-us-east-1c"];
const WORKERS: [&str; 3] = ["nodes-a", "nodes-b", "nodes-c"];
const GROUP_SIZE: usize = 3;
/// What kOps 1.37.0-alpha.1 needed for this roll, measured separately. A peer's own count replaces it.
const KOPS_AWS_CALLS: f64 = 1025.0;
const ROLL: &str = "rolling-update cluster --yes";

#[derive(Clone, Copy)]
enum Driver<'a> {
    Tool(Tool<'a>, &'a str),
    Floor { parallel: bool },
}

/// A roll that replaced every instance.
struct Rolled {
    cost: Cost,
    /// The recorder's violations, and what was left behind.
    harm: Vec<String>,
}

pub fn run(serial: bool, parallel: bool, peer: Option<&Path>, report: &mut Report) -> Result<()> {
    let together = format!("{ROLL} --max-parallel-groups {}", WORKERS.len());
    let rolls = [
        serial.then_some(("Roll, defaults", ROLL, "Serial floor", false, 1.05)),
        parallel.then_some(("Roll, 3 groups at once", &together, "Parallel floor", true, 1.08)),
    ];
    let rolls: Vec<_> = rolls.into_iter().flatten().collect();
    if rolls.is_empty() {
        return Ok(());
    }
    let pairs = rolls
        .iter()
        .flat_map(|&(_, line, _, parallel, _)| [Driver::Tool(Tool::Ours, line), Driver::Floor { parallel }]);
    let results = roll_in_parallel(
        &pairs.chain(peer.map(|peer| Driver::Tool(Tool::Peer(peer), ROLL))).collect::<Vec<_>>(),
    )?;
    let (pairs, peer) = results.as_chunks();

    // `KOPS_AWS_CALLS` includes the calls to the store, so our count includes them too.
    let calls = |cost: Cost| Some(cost.aws_calls? + cost.store_calls?);
    let (rival, theirs) = match peer.first().and_then(|peer| calls(peer.cost)) {
        Some(theirs) => ("the peer's", theirs),
        None => ("kOps' recorded", KOPS_AWS_CALLS),
    };
    for ((what, _, floor_name, _, most), [ours, floor]) in rolls.into_iter().zip(pairs) {
        ensure!(floor.harm.is_empty(), "the floor is no yardstick, since it did harm: {:?}", floor.harm);
        ours.harm.iter().for_each(|harm| eprintln!("{what}: {harm}"));
        report.cost(what, ours.cost);
        report.cost(floor_name, floor.cost);
        report.target(
            &format!("{what}: time against the floor"),
            Unit::Times,
            ours.cost.wall / floor.cost.wall,
            most,
        );
        report.target(&format!("{what}: harm and leftovers"), Unit::Count, ours.harm.len() as f64, 0.0);
        let fewer = format!("{what}: AWS and store calls, fewer than {rival} {theirs}");
        report.target(&fewer, Unit::Count, calls(ours.cost), theirs - 1.0);
    }
    for peer in peer {
        peer.harm.iter().for_each(|harm| eprintln!("Peer: {harm}"));
        report.cost("Peer: Roll, defaults", peer.cost);
    }
    Ok(())
}

fn roll_in_parallel(drivers: &[Driver]) -> Result<Vec<Rolled>> {
    // Starting a lab is heavy work, so no roll begins before the last lab is up.
    let labs: Vec<_> = drivers.iter().map(|_| reference_cluster()).collect();
    eprintln!("{} rolls begin; the serial ones take about 8 minutes", labs.len());
    thread::scope(|scope| {
        let rolls: Vec<_> =
            labs.iter().zip(drivers).map(|(lab, &driver)| scope.spawn(move || roll(lab, driver))).collect();
        rolls.into_iter().map(|roll| roll.join().map_err(|_| anyhow!("a roll panicked"))?).collect()
    })
}

fn reference_cluster() -> Lab {
    let builder = with_reference_timing().control_plane(CONTROL_PLANE.len()).outdated();
    let lab = WORKERS.iter().fold(builder, |lab, group| lab.workers(group, GROUP_SIZE)).start();
    deploy_apps(&lab);
    lab.recorder().expect_control_plane_first();
    lab
}

pub fn with_reference_timing() -> Builder {
    let (seconds, quick) = (Duration::from_secs, Timing::default());
    let timing = Timing {
        // From the launch, which includes the time that the instance is pending.
        boot: seconds(20) - quick.aws.launch,
        pod_start: seconds(2),
        pod_stop: seconds(1),
        // Kubernetes' default.
        node_grace: seconds(50),
        ..quick
    };
    // The figures of kOps that we compare with were taken on a tidy cluster.
    Lab::builder().tidy().timing(timing)
}

pub fn deploy_apps(lab: &Lab) {
    for app in ["web", "api"] {
        lab.deploy(app, 6, Budget::MaxUnavailable(1));
    }
}

fn roll(lab: &Lab, driver: Driver) -> Result<Rolled> {
    let cost = match driver {
        Driver::Tool(tool, line) => tool.measure(lab, line)?,
        Driver::Floor { parallel } => {
            let began = Instant::now();
            floor::roll(lab, &CONTROL_PLANE, &WORKERS, parallel);
            Cost { wall: began.elapsed().as_secs_f64(), ..Cost::default() }
        }
    };
    let recorder = lab.recorder();
    let (replaced, all) =
        (recorder.nodes(EventKind::Terminated).len(), CONTROL_PLANE.len() + WORKERS.len() * GROUP_SIZE);
    ensure!(replaced == all, "a roll replaced {replaced} instances of {all}");
    Ok(Rolled { cost, harm: [recorder.violations(), recorder.leftovers()].concat() })
}

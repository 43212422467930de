//! Validation and the roll's preview, on frozen clusters of four sizes.

use std::{
    fs, io,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use kops_lab::Lab;

use crate::{
    listing,
    measure::{Cost, MIB, Tool},
    report::{Report, Unit},
    waiting,
};

/// A median is of at least this many runs and this much time, after one run that warms the caches.
const MIN_RUNS: usize = 9;
const MIN_DURATION: Duration = Duration::from_secs(5);
const PODS_PER_WORKER: usize = 30;
/// Five static pods and the daemon.
const PODS_PER_CONTROL_PLANE: usize = 6;
const VALIDATE: &str = "validate cluster";
const PREVIEW: &str = "rolling-update cluster";

struct Cluster<'a> {
    lab: Lab,
    nodes: usize,
    pods: usize,
    peer: Option<&'a Path>,
}

/// With `hold`, the largest cluster stays until the input ends.
pub fn run(peer: Option<&Path>, hold: bool, report: &mut Report) -> Result<()> {
    let small = Cluster::start(1, 1, 3, peer).measure("Validate", VALIDATE, report)?;
    report.target("Validate, 4 nodes: wall time", Unit::Seconds, small.wall, 0.05);
    report.target("Validate, 4 nodes: memory", Unit::Memory, small.memory, 25.0 * MIB);
    let tenth = Cluster::start(3, 10, 10, peer).measure("Validate", VALIDATE, report)?;
    let large = Cluster::start(3, 10, 100, peer);
    large.compare_with_targets(tenth, report)?;
    if hold {
        report.print()?;
        large.lab.env().iter().for_each(|(name, value)| eprintln!("export {name}={value}"));
        eprintln!("Enter measures again, with the binaries as they are then. Ctrl-D goes on.");
        for line in io::stdin().lines() {
            line?;
            let mut again = Report::default();
            large.compare_with_targets(tenth, &mut again)?;
            again.print()?;
        }
    }
    let share = waiting::measure(&large.lab, "nodes-0", "nodes-1")?;
    report.target("Waiting roll, 1,000 workers: share of a core", Unit::Times, share, 0.05);
    Ok(())
}

/// Compares 1,000 workers with five times as many, which is the most that Kubernetes supports.
pub fn run_largest(report: &mut Report) -> Result<()> {
    let measure = |groups| {
        let cluster = Cluster::start(3, groups, 100, None);
        let validate = cluster.measure("Validate", VALIDATE, report)?;
        cluster.set_templates(2);
        anyhow::Ok([validate, cluster.measure("Preview, all outdated", PREVIEW, report)?])
    };
    let [fifth, largest] = [10, 50].map(measure);
    for ((what, fifth), largest) in ["Validate", "Preview"].into_iter().zip(fifth?).zip(largest?) {
        for (name, fifth, largest) in
            [("CPU", fifth.cpu, largest.cpu), ("memory", fifth.memory, largest.memory)]
        {
            let growth = largest.zip(fifth).map(|(largest, fifth)| largest / fifth);
            report.target(&format!("{what}, 5,000 workers: {name} against 1,000"), Unit::Times, growth, 6.0);
        }
    }
    Ok(())
}

impl<'a> Cluster<'a> {
    fn start(control_plane: usize, groups: usize, size: usize, peer: Option<&'a Path>) -> Self {
        let (began, workers) = (Instant::now(), groups * size);
        let builder = Lab::builder().control_plane(control_plane).frozen(PODS_PER_WORKER);
        let lab = (0..groups).fold(builder, |lab, n| lab.workers(&format!("nodes-{n}"), size)).start();
        let nodes = control_plane + workers;
        let pods = control_plane * PODS_PER_CONTROL_PLANE + workers * PODS_PER_WORKER;
        eprintln!("{nodes} nodes and {pods} pods are up after {:.0?}", began.elapsed());
        Self { lab, nodes, pods, peer }
    }

    fn compare_with_targets(&self, tenth: Cost, report: &mut Report) -> Result<()> {
        // Alternate the two, so that a busy moment of the machine slows both.
        let [validate, listing] = medians(|| {
            Ok([Tool::Ours.measure(&self.lab, VALIDATE)?, listing::measure(&self.lab, self.pods)?])
        })?;
        self.record("Validate", VALIDATE, validate, report)?;
        report.cost("One paged protobuf listing of those pods", listing);
        let what = "Validate, 1,000 workers";
        report.target(
            &format!("{what}: time against the listing"),
            Unit::Times,
            validate.wall / listing.wall,
            0.4,
        );
        report.target(&format!("{what}: memory"), Unit::Memory, validate.memory, 40.0 * MIB);
        report.target(&format!("{what}: AWS calls"), Unit::Count, validate.aws_calls, 10.0);
        let growth = validate.cpu.zip(tenth.cpu).map(|(large, tenth)| large / tenth);
        report.target(&format!("{what}: CPU against 100 workers"), Unit::Times, growth, 12.0);

        // The instances were all launched from the first version of their template.
        for (what, version) in [("Preview, up to date", 1), ("Preview, all outdated", 2)] {
            self.set_templates(version);
            let preview = self.measure(what, PREVIEW, report)?;
            report.target(
                &format!("{what}: time against the listing"),
                Unit::Times,
                preview.wall / listing.wall,
                0.6,
            );
            report.target(&format!("{what}: memory"), Unit::Memory, preview.memory, 64.0 * MIB);
            report.target(&format!("{what}: AWS calls"), Unit::Count, preview.aws_calls, 10.0);
        }
        self.set_templates(1);
        Ok(())
    }

    fn set_templates(&self, latest: u32) {
        self.lab.aws().with(|world| world.templates.values_mut().for_each(|it| it.latest = latest));
    }

    fn measure(&self, what: &str, line: &str, report: &mut Report) -> Result<Cost> {
        let [ours] = medians(|| Ok([Tool::Ours.measure(&self.lab, line)?]))?;
        self.record(what, line, ours, report)?;
        Ok(ours)
    }

    /// Reports our cost, and measures the peer's beside it.
    fn record(&self, what: &str, line: &str, ours: Cost, report: &mut Report) -> Result<()> {
        let run = format!("{what}, {} nodes, {} pods", self.nodes, self.pods);
        report.cost(&run, ours);
        if let Some(peer) = self.peer {
            let [theirs] = medians(|| Ok([Tool::Peer(peer).measure(&self.lab, line)?]))?;
            report.cost(&format!("Peer: {run}"), theirs);
        }
        Ok(())
    }
}

fn medians<const N: usize>(round: impl Fn() -> Result<[Cost; N]>) -> Result<[Cost; N]> {
    round()?;
    let (mut rounds, began, before) = (Vec::new(), Instant::now(), stolen_and_total_ticks());
    while rounds.len() < MIN_RUNS || began.elapsed() < MIN_DURATION {
        rounds.push(round()?);
    }
    if let Some(((stolen, all), (stolen_now, all_now))) = before.zip(stolen_and_total_ticks()) {
        let percent = 100 * (stolen_now - stolen) / (all_now - all).max(1);
        eprintln!("  {} runs, while the hypervisor withheld {percent}% of the CPU time", rounds.len());
    }
    Ok(std::array::from_fn(|n| Cost::median(&rounds.iter().map(|round| round[n]).collect::<Vec<_>>())))
}

/// On Linux, the CPU time that went to other virtual machines, and all of it. A short run's wall time grows with it.
fn stolen_and_total_ticks() -> Option<(u64, u64)> {
    let stat = fs::read_to_string("/proc/stat").ok()?;
    let ticks: Vec<u64> =
        stat.split_whitespace().skip(1).take(8).map_while(|word| word.parse().ok()).collect();
    Some((*ticks.get(7)?, ticks.iter().sum()))
}

//! Measures the release binaries in the lab, and compares the figures with their targets.
//!
//! `docs/benchmarks.md` has the method. A missed target is reported; only a broken run fails.

mod dump_nodes;
mod floor;
mod listing;
mod measure;
mod report;
mod resources;
mod roll;
mod validate;
mod waiting;
mod wide;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::report::Report;

#[derive(Parser)]
#[command(bin_name = "cargo bench --bench bench --")]
struct Flags {
    /// What to measure [default: all]
    scenarios: Vec<Scenario>,
    /// Measure the plugins in this folder, such as target/dist after `cargo dist`
    #[arg(long, value_name = "FOLDER")]
    plugins: Option<PathBuf>,
    /// A kOps binary to run on the same scenarios
    #[arg(long, value_name = "PATH")]
    peer: Option<PathBuf>,
    /// Keep the largest cluster, print its environment, and measure it again at each line of input
    #[arg(long)]
    hold: bool,
    /// Cargo passes this to a benchmark, but not under `cargo test`, whose binaries are not optimised
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// Validation, the preview and a waiting roll, on clusters of 4 to 1,000 nodes
    Validate,
    /// Validation and the preview on 5,000 nodes and 150,000 pods
    Largest,
    /// The dump of Kubernetes resources and pod logs, on 1,000 nodes
    DumpResources,
    /// The reference roll with defaults, and the serial floor
    Roll,
    /// The reference roll with three groups at once, and the parallel floor
    Parallel,
    /// One group of 12 with a wide surge, with and without a load balancer
    Wide,
    /// The dump of 100 slow nodes over SSH, and of a 1 GiB log
    DumpNodes,
}

fn main() -> Result<ExitCode> {
    if env::args_os().nth(1).is_some_and(|word| word == measure::LAUNCH) {
        return measure::launch(env::args_os().skip(2));
    }
    let flags = Flags::parse();
    if !flags.bench {
        eprintln!("This measures release binaries; run it with `cargo bench`.");
        return Ok(ExitCode::SUCCESS);
    }
    // SAFETY: no other thread exists yet.
    #[allow(unsafe_code)]
    unsafe {
        env::set_var("KOPS_LAB_SLOTS", roll::MAX_LABS.to_string());
    }
    flags.plugins.as_deref().map(measure::use_plugins_in).transpose()?;
    let peer = flags.peer.as_deref().map(measure::find_peer).transpose()?;
    let wanted = |scenario| flags.scenarios.is_empty() || flags.scenarios.contains(&scenario);
    let mut report = Report::default();
    // The short runs need the machine to themselves, so the rolls come after them.
    if wanted(Scenario::Validate) {
        validate::run(peer.as_deref(), flags.hold, &mut report)?;
    }
    if wanted(Scenario::Largest) {
        validate::run_largest(&mut report)?;
    }
    if wanted(Scenario::DumpNodes) {
        dump_nodes::run(&mut report)?;
    }
    if wanted(Scenario::DumpResources) {
        resources::run(&mut report)?;
    }
    if wanted(Scenario::Wide) {
        wide::run(&mut report)?;
    }
    roll::run(wanted(Scenario::Roll), wanted(Scenario::Parallel), peer.as_deref(), &mut report)?;
    report.print()?;
    Ok(ExitCode::SUCCESS)
}

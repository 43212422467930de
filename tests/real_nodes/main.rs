//! `cargo real-nodes`: the real binaries against real kubelets, containerd and kube-proxy. It needs root.

#![allow(clippy::unwrap_used, reason = "a helper's panic is its scenario's failure")]
#![allow(clippy::print_stdout, reason = "the figures are what the command is for")]

mod app;
mod dump;
mod kubelets;
mod migrate;
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../e2e/plugin.rs"]
mod plugin;
mod roll;

use std::{env, process::ExitCode, time::Instant};

use anyhow::{Result, bail, ensure};
use kops_lab::{real_nodes::sandbox, tools};
use tokio::task::JoinSet;

const USAGE: &str = "\
Usage: cargo real-nodes [WORD...]   run every scenario, or those with one of these words in their name
       cargo real-nodes --list      name the scenarios
       cargo real-nodes --check     say whether this machine can run them";
const INTERRUPTED: u8 = 130;
/// Scenarios mostly wait, so two cores carry this many.
const AT_ONCE: usize = 3;

type Scenario = (&'static str, fn());

macro_rules! scenarios {
    ($($scenario:path),* $(,)?) => { &[$((stringify!($scenario), $scenario)),*] };
}

const SCENARIOS: &[Scenario] = scenarios![
    roll::a_roll_under_traffic_drops_no_request,
    roll::a_soak_keeps_the_old_nodes_and_a_rollback_makes_the_app_whole,
    roll::a_power_cut_without_a_drain_drops_requests,
    roll::an_app_that_crashes_at_once_on_new_nodes_stops_the_roll,
    roll::an_app_that_crashes_after_it_was_ready_on_new_nodes_stops_the_roll,
    roll::a_node_with_a_dead_kubelet_is_replaced,
    roll::a_long_grace_period_is_honoured,
    dump::the_dump_has_real_logs_and_redacts_them,
    kubelets::simulated_kubelets_report_what_real_ones_do,
    migrate::etcd_starts_from_image_volumes_with_containerd_2_1,
    migrate::containerd_1_7_is_refused_and_could_not_have_run_etcd,
    migrate::a_closed_gate_is_refused_and_could_not_have_run_etcd,
];

fn main() -> ExitCode {
    let args: Vec<_> = env::args().skip(1).collect();
    let outcome = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        // The sandbox runs this program again, with the name of one scenario.
        [name] if sandbox::is_inside() => run_here(name),
        ["--check"] => check_machine().map(|()| print("This machine can run real nodes.")),
        ["--list"] => Ok(print(&SCENARIOS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join("\n"))),
        ["--help" | "-h"] => Ok(print(USAGE)),
        ref words => run_in_sandboxes(words),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn print(text: &str) -> ExitCode {
    println!("{text}");
    ExitCode::SUCCESS
}

fn check_machine() -> Result<()> {
    let missing = sandbox::missing();
    ensure!(missing.is_empty(), "this machine cannot run real nodes. It needs:\n  {}", missing.join("\n  "));
    Ok(())
}

fn run_here(wanted: &str) -> Result<ExitCode> {
    let Some((_, scenario)) = SCENARIOS.iter().find(|(name, _)| *name == wanted) else {
        bail!("there is no scenario {wanted}");
    };
    scenario();
    Ok(ExitCode::SUCCESS)
}

#[tokio::main(flavor = "current_thread")]
async fn run_in_sandboxes(words: &[&str]) -> Result<ExitCode> {
    let names = || SCENARIOS.iter().map(|(name, _)| *name);
    if let Some(word) = words.iter().find(|word| !names().any(|name| name.contains(**word))) {
        bail!("no scenario has {word:?} in its name\n\n{USAGE}");
    }
    check_machine()?;
    // Nothing can be fetched from inside.
    tools::kubernetes()?;
    kops_lab::real_nodes::install()?;

    let mut waiting = names().filter(|name| words.is_empty() || words.iter().any(|word| name.contains(word)));
    println!("Running {} scenario(s) on real nodes, {AT_ONCE} at a time.", waiting.clone().count());
    let (mut running, mut passed, mut failed, mut is_interrupted) = (JoinSet::new(), 0, 0, false);
    loop {
        while !is_interrupted
            && running.len() < AT_ONCE
            && let Some(name) = waiting.next()
        {
            let (program, began) = (env::current_exe()?, Instant::now());
            running.spawn(async move { (name, sandbox::run(&program, &[name]).await, began.elapsed()) });
        }
        let Some(ended) = running.join_next().await else { break };
        let (name, output, took) = ended?;
        let output = output?;
        if output.status.code().is_none_or(|code| code == i32::from(INTERRUPTED)) {
            is_interrupted = true;
            continue;
        }
        let (verdict, count) =
            if output.status.success() { ("ok", &mut passed) } else { ("FAILED", &mut failed) };
        *count += 1;
        println!("{name} ... {verdict} in {} s", took.as_secs());
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            .lines()
            .for_each(|line| println!("  {line}"));
    }
    if is_interrupted {
        eprintln!("Interrupted.");
        return Ok(INTERRUPTED.into());
    }
    println!("\n{passed} passed, {failed} failed");
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

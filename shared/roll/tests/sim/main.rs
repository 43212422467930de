//! Whole rolls against a simulated cloud and cluster, on a paused clock.
//!
//! [`world`], [`cloud`] and [`kube`] hold the true state and move it along. [`client`] serves it to the
//! real planner and executor, late and unreliably. [`judge`], [`judge_harm`] and [`judge_steering`]
//! check each write and each ending against the true state. There are three [kinds of cloud](cloud::CloudKind).
//!
//! `SIM_SEED=7 cargo test -p kops-roll --test sim random::rolls_on_a_cloud_that_detaches -- --nocapture`
//! replays one random roll, and `SIM_ROLLS` sets how many there are.

#![allow(clippy::unwrap_used, reason = "a panic is how the simulator fails")]

mod client;
mod cloud;
mod faults;
mod harness;
mod hopeless;
mod judge;
mod judge_harm;
mod judge_steering;
mod kube;
mod random;
mod scenarios;
mod steered;
mod world;
mod write_logs;

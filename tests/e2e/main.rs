//! The real binaries, run through the real kubectl against the lab.

#![allow(clippy::unwrap_used, reason = "a helper's panic is its test's failure")]

mod access;
mod clouds;
mod dump;
mod environment;
mod etcd;
mod golden;
mod labs;
mod plugin;
mod quorum;
mod reconcile;
mod roll;
mod upgrade;
mod validate;

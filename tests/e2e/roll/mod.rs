//! `kubectl kops-rolling-update`.

mod bad_image;
mod balancers;
mod blockers;
mod ending;
mod faults;
mod hooks;
mod iam;
mod job;
mod kinds;
mod moto;
mod returning;
mod stopping;
pub mod support;
mod whole;

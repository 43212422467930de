//! `kubectl kops-rolling-update`.

mod bad_image;
mod balancers;
mod blockers;
mod complete;
mod faults;
mod forecast;
mod hooks;
mod iam;
mod job;
mod kinds;
mod moto;
mod returning_pods;
mod steering;
mod stopping;
pub mod support;
mod termination;

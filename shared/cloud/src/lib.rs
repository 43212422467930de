//! What we ask of a cloud, with AWS behind it.
//!
//! A [`Session`] holds the user's settings and credentials and makes each call. [`Aws`] is what we ask
//! about one cluster. Reads are retried here. A write is one request: its caller looks before it repeats.

mod addresses;
mod aws;
mod balancers;
mod call;
mod clock;
mod credentials;
mod download;
mod ec2;
mod element;
mod failure;
mod fleet;
mod hosts;
mod identity;
mod instances;
mod inventory;
mod karpenter;
mod machines;
mod owned;
mod patience;
mod pools;
mod session;
mod tagged;
#[cfg(test)]
mod tests;
mod transport;
mod user_data;
mod weights;

pub use aws::Aws;
pub use failure::Failure;
pub use hosts::{Host, Hosts};
pub use inventory::{Kind, Progress, Resource};
pub use session::Session;

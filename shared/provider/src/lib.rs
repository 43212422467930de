//! What the plugins ask of a cloud. It links no SDK, so the roll and its simulator can use it.
//!
//! A [`Provider`] is one cluster's machines in one cloud. Its methods state intent, such as "remove this
//! instance", and the provider chooses the calls. What only some clouds can do is in optional parts.
//!
//! [`aws`] is the half of the AWS provider that needs no client. The crate `kops-cloud` makes its calls.

pub mod aws;
pub mod compat;
mod launches;
mod obstacles;
mod parts;
mod provider;
mod refiller;

pub use async_trait::async_trait;
pub use launches::{LaunchComparison, LaunchQuery};
pub use obstacles::{Depth, Findings, GroupWork, Obstacle, ObstacleKind};
pub use parts::{Diagnostics, LoadBalancers, Surges};
pub use provider::{PendingRemoval, Provider, Reading, Removal, UserDataSource, unsupported};
pub use refiller::Refiller;

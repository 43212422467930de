//! The clouds that a cluster can run on. Each has a folder of its own, and so far that is only AWS.

mod aws;
mod hosts;
mod inventory;
mod sessions;

pub use aws::{
    Aws,
    client::{Failure, Session},
};
pub use hosts::{Host, Hosts};
pub use inventory::{Kind, Progress, Resource};
pub use sessions::Sessions;

//! The clouds that a cluster can run on. Each has a folder of its own, and so far that is only AWS.

mod api_access;
mod aws;
mod cloud;
mod compat;
mod hosts;
mod inventory;
mod options;
mod sessions;

pub use api_access::{ApiAccess, ApiTls};
pub use aws::{
    Aws,
    client::{Failure, Session},
};
pub use cloud::Cloud;
pub use hosts::{Host, Hosts};
pub use inventory::{Inventory, Kind, Progress, Resource};
pub use options::ConnectOptions;
pub use sessions::Sessions;

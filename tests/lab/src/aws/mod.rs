//! A simulated AWS on loopback, which the real SDK reaches through `AWS_ENDPOINT_URL` and `S3_ENDPOINT`.
//!
//! [`Aws`] is the server and [`World`] is the account behind it. A test arranges and inspects the world
//! inside [`Aws::with`]. Groups launch, replace and scale in by themselves, at the pace set by [`Timing`].
//! Signatures are checked: see [`World::secrets`].

mod autoscaling;
mod balancing;
mod calls;
mod credentials;
mod ec2;
mod lifecycle;
mod network;
mod resources;
mod s3;
mod server;
mod signing;
mod templates;
#[cfg(test)]
mod tests;
mod wire;
mod world;

use std::sync::{Arc, Mutex, PoisonError};

pub use calls::{Call, Faults};
pub use resources::{
    Activity, ApiBalancer, Balancer, BalancerKind, Bucket, EndedBy, Ending, Group, GroupSetup, Instance,
    Launch, Object, Role, State, Tags, Target, TargetState, Template, Timing, Version, Volume, Withdrawal,
};
pub(crate) use templates::IMAGE_NAME;
pub use templates::TemplateData;
pub use world::World;

/// See [`Aws::on_end`].
pub type EndHook = Box<dyn Fn(&Instance) + Send + Sync>;
/// See [`Aws::before_call`].
pub type CallHook = Box<dyn Fn(&Call, &mut World) + Send + Sync>;

/// How the server behaves towards its clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reachability {
    /// Requests are answered.
    Up,
    /// Open connections are closed and new ones are refused. The port stays reserved.
    Refuse,
    /// Connections are accepted, but requests are not carried out, recorded or answered, even later.
    Hang,
}

/// The running server. It has a thread of its own, and stops when the last clone is dropped.
#[derive(Clone)]
pub struct Aws {
    world: SharedWorld,
    server: Arc<server::Server>,
}

impl Aws {
    /// Starts an empty account in `region`, on a free port. Fails if no port or thread can be had.
    pub async fn start(region: &str) -> anyhow::Result<Aws> {
        let world = SharedWorld(Arc::new(Mutex::new(World::new(region))));
        let server = Arc::new(server::Server::start(world.clone()).await?);
        Ok(Aws { world, server })
    }

    /// The endpoint of every service: `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://{}", self.server.address)
    }

    /// Locks the world, brings it up to the present and runs `f`. Calling it from `f` or a hook deadlocks.
    pub fn with<R>(&self, f: impl FnOnce(&mut World) -> R) -> R {
        self.world.with(f)
    }

    /// Makes a call to EC2, Auto Scaling or load balancing as a script would, with no need of a signature:
    /// `Version=2016-11-15&Action=TerminateInstances&InstanceId.1=ID`. Returns the status and the answer.
    pub fn call(&self, form: &str) -> (u16, String) {
        self.with(|world| world.call(form))
    }

    /// Changes how the server can be reached, and returns once that holds. Time goes on either way.
    /// Not for use inside [`Aws::with`] or a hook.
    pub fn set_reachability(&self, reachability: Reachability) {
        self.server.set_reachability(reachability);
    }

    /// Adds a hook that runs once per instance, as its [`Instance::ended`] is set and before the caller
    /// gets an answer. The world is locked meanwhile, and the thread may be running an async runtime.
    pub fn on_end(&self, hook: EndHook) {
        self.with(|world| world.end_hooks.push(hook));
    }

    /// Adds a hook that runs before each call, and before its faults are decided. `status` is still 0.
    pub fn before_call(&self, hook: CallHook) {
        self.with(|world| world.call_hooks.push(Arc::new(hook)));
    }
}

#[derive(Clone)]
struct SharedWorld(Arc<Mutex<World>>);

impl SharedWorld {
    fn with<R>(&self, f: impl FnOnce(&mut World) -> R) -> R {
        // An assertion that failed under the lock must not be buried by later panics.
        let mut world = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        world.advance(std::time::Instant::now());
        f(&mut world)
    }
}

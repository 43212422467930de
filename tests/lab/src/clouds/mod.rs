//! Simulated GCE, OpenStack and Hetzner Cloud on loopback, with Cloud Storage and Swift.
//!
//! [`Cloud`] is the server and [`World`] is the project behind it. A test arranges and inspects the world
//! inside [`Cloud::with`]. On OpenStack and Hetzner, a stand-in for kOps creates the servers.

mod gce;
mod gcs;
mod hetzner;
mod kops;
mod managed_groups;
mod octavia;
mod openstack;
mod server;
mod specs;
mod swift;
mod wire;
mod world;

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde_json::json;

pub use wire::Call;
pub use world::{Group, Server, State, Timing, World};

use crate::{Locked, Machine, Store};

/// The project on GCE.
pub const PROJECT: &str = "lab-project";
/// The region on every cloud.
pub const REGION: &str = "lab-east1";
/// The password on OpenStack, and the token on Hetzner.
pub const SECRET: &str = "lab-secret";

/// Which cloud is simulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloudKind {
    /// With a `gs://` store.
    Gce,
    /// With a `swift://` store.
    OpenStack,
    /// With a `hos://` store, in the simulated S3.
    Hetzner,
}

impl CloudKind {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Gce, Self::OpenStack, Self::Hetzner];

    /// kOps' name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gce => "gce",
            Self::OpenStack => "openstack",
            Self::Hetzner => "hetzner",
        }
    }

    /// What the cloud's API calls the machine `name`. On GCE that is the name itself.
    pub fn id_of(self, name: &str) -> String {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
        match self {
            Self::Gce => name.into(),
            Self::OpenStack => format!("{:08x}-0000-4000-8000-{:012x}", hash >> 32, hash & 0xffff_ffff),
            Self::Hetzner => (hash % 900_000_000 + 100_000_000).to_string(),
        }
    }

    pub(crate) fn provider_id(self, machine: &Machine) -> String {
        let id = self.id_of(&machine.id);
        match self {
            Self::Gce => format!("gce://{PROJECT}/{}/{id}", machine.zone),
            Self::OpenStack => format!("openstack:///{id}"),
            Self::Hetzner => format!("hcloud://{id}"),
        }
    }

    pub(crate) fn store_url(self) -> String {
        let scheme = match self {
            Self::Gce => "gs",
            Self::OpenStack => "swift",
            Self::Hetzner => "hos",
        };
        format!("{scheme}://{}", Store::BUCKET)
    }
}

/// The running server. It has a thread of its own, and stops when the last clone is dropped.
#[derive(Clone)]
pub struct Cloud {
    world: Arc<Mutex<World>>,
    server: Arc<server::Server>,
    home: PathBuf,
}

impl Cloud {
    /// Starts an empty project on a free port. The objects of its store are the files in `folder/state`.
    /// `folder/home` gets the credentials, and the stand-in `kops`.
    pub fn start(kind: CloudKind, folder: &Path) -> Result<Self> {
        let home = folder.join("home");
        fs::create_dir_all(&home)?;
        let world = Arc::new(Mutex::new(World::new(kind, folder.join("state"))));
        let cloud = Self { server: server::Server::start(world.clone())?.into(), world, home };
        cloud.with(|world| world.url = cloud.url());
        fs::write(cloud.home.join("kops"), include_str!("kops.sh"))?;
        fs::set_permissions(cloud.home.join("kops"), fs::Permissions::from_mode(0o755))?;
        fs::write(cloud.home.join("kops.port"), cloud.server.address.port().to_string())?;
        fs::write(cloud.home.join("identity-token"), SECRET)?;
        let federation = json!({
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/lab/providers/lab",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": format!("{}/token", cloud.url()),
            "credential_source": {"file": cloud.home.join("identity-token")},
        });
        fs::write(cloud.home.join("google.json"), federation.to_string())?;
        Ok(cloud)
    }

    /// `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://{}", self.server.address)
    }

    /// Locks the world, brings it up to the present and runs `f`.
    pub fn with<R>(&self, f: impl FnOnce(&mut World) -> R) -> R {
        let mut world = self.world.locked();
        world.advance();
        f(&mut world)
    }

    /// The variables that lead a client to this server, whichever cloud it asks for.
    pub fn env(&self) -> BTreeMap<&'static str, String> {
        let url = self.url();
        BTreeMap::from([
            ("GOOGLE_APPLICATION_CREDENTIALS", self.home.join("google.json").display().to_string()),
            ("GCE_METADATA_HOST", self.server.address.to_string()),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", format!("{url}/compute/v1/")),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", format!("{url}/storage/v1/")),
            ("OS_AUTH_URL", format!("{url}/identity/v3")),
            ("OS_REGION_NAME", REGION.into()),
            ("OS_USERNAME", "lab".into()),
            ("OS_PASSWORD", SECRET.into()),
            ("OS_DOMAIN_NAME", "Default".into()),
            ("OS_PROJECT_NAME", PROJECT.into()),
            ("HCLOUD_ENDPOINT", format!("{url}/v1")),
            ("HCLOUD_TOKEN", SECRET.into()),
        ])
    }
}

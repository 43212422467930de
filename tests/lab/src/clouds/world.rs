//! What all three clouds have: groups, servers that take time to start and to go, tokens and faults.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::Value;

use super::managed_groups::Member;
use super::octavia::PoolMember;
use super::wire::{Call, Reply, Request};
use super::{CloudKind, REGION, gce, hetzner, openstack};
use crate::{Machine, Power, Role};

/// GCE's clock is this far behind. A roll there waits until a machine is a minute old, so it saves time.
const CLOCK_BEHIND: Duration = Duration::from_secs(25);

/// How long the cloud takes.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// From a request until the server runs. 400 ms by default.
    pub start: Duration,
    /// From a request until it is off, or gone. 400 ms.
    pub stop: Duration,
}

/// An instance group.
#[derive(Clone, Debug)]
pub struct Group {
    /// Its role.
    pub role: Role,
    /// Its `minSize`.
    pub size: usize,
    /// Its servers take these in turn.
    pub zones: Vec<String>,
    /// Servers of an earlier version are outdated.
    pub version: u64,
    /// While it is set, each launch fails with it.
    pub launch_error: Option<String>,
}

/// How far a server is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum State {
    Starting,
    Running,
    Stopping,
    Off,
    Deleting,
    Failed,
}

/// One life of one machine.
#[derive(Clone, Debug)]
pub struct Server {
    /// Its name, and its Node's.
    pub name: String,
    /// No other server has had it.
    pub number: u64,
    /// Its instance group.
    pub group: String,
    /// How far it is.
    pub state: State,
    /// Whether the cloud refuses to delete it.
    pub protected: bool,
    /// On OpenStack, whether it is in error though it runs.
    pub is_in_error: bool,
    pub(super) zone: String,
    pub(super) address: String,
    pub(super) version: u64,
    pub(super) created: Timestamp,
    since: Instant,
    seeded: bool,
}

impl Server {
    pub(super) fn enter(&mut self, state: State) {
        (self.state, self.since) = (state, Instant::now());
    }
}

/// A project.
pub struct World {
    /// Which cloud it is in.
    pub kind: CloudKind,
    /// By name.
    pub groups: BTreeMap<String, Group>,
    /// Those that exist.
    pub servers: Vec<Server>,
    /// Every request so far.
    pub calls: Vec<Call>,
    /// How long things take.
    pub timing: Timing,
    /// The most items on one page of a list. 2 by default.
    pub page_size: usize,
    /// Throttles every call whose number is a multiple of this.
    pub throttle_every: Option<usize>,
    /// A call is denied if its `METHOD path` holds one of these.
    pub denied: Vec<String>,
    /// The tokens that have not expired.
    pub tokens: BTreeSet<String>,
    /// What every console shows.
    pub console: String,
    /// The address of the API's load balancer.
    pub api_address: String,
    /// Hetzner's limit on calls in an hour. By default ten times the usual one, so that tests are quick.
    pub calls_per_hour: u32,
    /// On OpenStack, whether the workers are in the pool of a Service.
    pub has_service_pool: bool,
    /// On GCE, whether the groups replace their instances by themselves.
    pub updates_proactively: bool,
    /// On GCE, a zone whose lists fail.
    pub unreachable_zone: Option<String>,
    /// In Cloud Storage, the ACL of each object that a client wrote.
    pub acls: BTreeMap<String, Value>,
    /// The tasks that the stand-in kOps would change besides the servers.
    pub pending_changes: Vec<String>,
    /// While it is set, the stand-in kOps fails with it.
    pub kops_error: Option<String>,
    /// The arguments of each run of the stand-in kOps.
    pub kops_runs: Vec<String>,
    /// What clients did that would have done harm.
    pub violations: Vec<String>,
    pub(super) members: Vec<Member>,
    pub(super) operations: BTreeMap<String, Value>,
    pub(super) pool_members: Vec<PoolMember>,
    /// Until when Octavia refuses changes.
    pub(super) balancer_busy_until: Instant,
    pub(super) url: String,
    store: PathBuf,
    last_number: u64,
}

impl World {
    pub(super) fn new(kind: CloudKind, store: PathBuf) -> Self {
        Self {
            kind,
            groups: BTreeMap::new(),
            servers: Vec::new(),
            calls: Vec::new(),
            timing: Timing { start: Duration::from_millis(400), stop: Duration::from_millis(400) },
            page_size: 2,
            throttle_every: None,
            denied: Vec::new(),
            tokens: BTreeSet::new(),
            console: "Booting Linux\r\n".into(),
            api_address: "127.0.0.1".into(),
            calls_per_hour: 36_000,
            has_service_pool: false,
            updates_proactively: false,
            unreachable_zone: None,
            acls: BTreeMap::new(),
            pending_changes: Vec::new(),
            kops_error: None,
            kops_runs: Vec::new(),
            violations: Vec::new(),
            members: Vec::new(),
            operations: BTreeMap::new(),
            pool_members: Vec::new(),
            balancer_busy_until: Instant::now(),
            url: String::new(),
            store,
            last_number: 0,
        }
    }

    /// Adds a group whose servers have run for a day. Workers are spread over two zones.
    pub fn add_group(&mut self, name: &str, role: Role, size: usize) {
        let letters =
            "abc".chars().cycle().skip(self.groups.len()).take(if role == Role::Node { 2 } else { 1 });
        let zones = letters.map(|letter| format!("{REGION}-{letter}")).collect();
        self.groups.insert(name.into(), Group { role, size, zones, version: 1, launch_error: None });
        for _ in 0..size {
            let server = self.launch(name, None);
            (server.state, server.seeded) = (State::Running, true);
            server.created -= Duration::from_hours(24);
            let member = Member::of(server);
            self.members.extend((self.kind == CloudKind::Gce).then_some(member));
        }
        self.add_api_members();
    }

    /// The group `name`. Panics if there is none.
    pub fn group(&mut self, name: &str) -> &mut Group {
        self.groups.get_mut(name).unwrap_or_else(|| panic!("there is no group {name}"))
    }

    /// The sorted names of a group's servers that are not being deleted.
    pub fn names(&self, group: &str) -> Vec<String> {
        let own = self.servers.iter().filter(|it| it.group == group && it.state != State::Deleting);
        BTreeSet::from_iter(own.map(|server| server.name.clone())).into_iter().collect()
    }

    /// How many calls have held `text` in their `METHOD path`, and succeeded.
    pub fn count(&self, text: &str) -> usize {
        self.calls.iter().filter(|call| call.status < 300 && call.is(text)).count()
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn new_token(&mut self) -> String {
        let token = format!("token-{}", self.next_number());
        self.tokens.insert(token.clone());
        token
    }

    /// `place` is a name and a zone. On OpenStack a server takes the address that its predecessor left.
    pub(super) fn launch(&mut self, group_name: &str, place: Option<(String, String)>) -> &mut Server {
        let (number, group) = (self.next_number(), self.groups[group_name].clone());
        let siblings = self.servers.iter().filter(|it| it.group == group_name).count();
        let default_place =
            || (format!("{group_name}-{number:04x}"), group.zones[siblings % group.zones.len()].clone());
        let (name, zone) = place.unwrap_or_else(default_place);
        let is_free = |address: &String| self.servers.iter().all(|it| it.address != *address);
        let first = if self.kind == CloudKind::OpenStack { 1 } else { number };
        let address =
            (first..).map(|n| format!("127.9.{}.{}", n / 200, n % 200 + 1)).find(is_free).unwrap_or_default();
        self.servers.push(Server {
            name,
            number,
            group: group_name.into(),
            state: if group.launch_error.is_some() { State::Failed } else { State::Starting },
            protected: false,
            is_in_error: false,
            zone,
            address,
            version: group.version,
            created: Timestamp::now()
                - if self.kind == CloudKind::Gce { CLOCK_BEHIND } else { Duration::ZERO },
            since: Instant::now(),
            seeded: false,
        });
        self.servers.last_mut().expect("it was just added")
    }

    /// The server that the cloud's API calls `id`.
    pub(super) fn find(&mut self, id: &str) -> Option<&mut Server> {
        let kind = self.kind;
        self.servers.iter_mut().find(|server| kind.id_of(&server.name) == id)
    }

    /// Each etcd cluster and control-plane group, with the server that holds that volume.
    pub(super) fn etcd_volumes(&self) -> Vec<(&'static str, &str, Option<&Server>)> {
        let groups = self.groups.iter().filter(|(_, group)| group.role == Role::ControlPlane);
        let holder =
            |group: &str| self.servers.iter().find(|it| it.group == group && it.state == State::Running);
        groups
            .flat_map(|(name, _)| ["main", "events"].map(|etcd| (etcd, name.as_str(), holder(name))))
            .collect()
    }

    pub(super) fn advance(&mut self) {
        let Timing { start, stop } = self.timing;
        self.servers.retain(|it| it.state != State::Deleting || it.since.elapsed() < stop);
        for server in &mut self.servers {
            match server.state {
                State::Starting if server.since.elapsed() >= start => server.enter(State::Running),
                State::Stopping if server.since.elapsed() >= stop => server.enter(State::Off),
                _ => {}
            }
        }
        self.advance_managed_groups();
        self.follow_nodes_in_service_pool();
    }

    pub(crate) fn machines(&self) -> Vec<Machine> {
        let machine = |server: &Server| Machine {
            id: server.name.clone(),
            group: server.group.clone(),
            role: self.groups[&server.group].role,
            zone: server.zone.clone(),
            address: server.address.clone(),
            power: match server.state {
                State::Starting | State::Failed => Power::Off,
                State::Running => Power::Running,
                State::Stopping | State::Off | State::Deleting => Power::ShuttingDown,
            },
            seeded: server.seeded,
        };
        self.servers.iter().map(machine).collect()
    }

    pub(super) fn handle(&mut self, request: &Request) -> Reply {
        self.advance();
        let reply = match (self.kind, &request.segments()[..]) {
            (_, ["kops"]) => self.run_kops(&String::from_utf8_lossy(&request.body)),
            (CloudKind::Gce, path) => gce::handle(self, request, path),
            (CloudKind::OpenStack, path) => openstack::handle(self, request, path),
            (CloudKind::Hetzner, path) => hetzner::handle(self, request, path),
        };
        self.calls.push(request.log(&reply));
        reply
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.throttle_every.is_some_and(|every| (self.calls.len() + 1).is_multiple_of(every))
    }

    pub(super) fn is_denied(&self, request: &Request) -> bool {
        let line = format!("{} {}", request.method(), request.head.uri);
        self.denied.iter().any(|text| line.contains(text))
    }

    /// The file of the store's object `name`.
    pub(super) fn object(&self, name: &str) -> PathBuf {
        self.store.join(name)
    }

    pub(super) fn put_object(&self, name: &str, content: &[u8]) -> std::io::Result<()> {
        let file = self.object(name);
        file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(file, content))
    }

    /// The whole name and the size of what begins with `prefix` and has no further `/`. A folder's name ends
    /// in one.
    pub(super) fn objects(&self, prefix: &str) -> Vec<(String, u64)> {
        let folder = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let entries =
            fs::read_dir(self.store.join(folder)).into_iter().flatten().flatten().filter_map(|entry| {
                let metadata = entry.metadata().ok()?;
                let slash = if metadata.is_dir() { "/" } else { "" };
                Some((format!("{folder}{}{slash}", entry.file_name().display()), metadata.len()))
            });
        entries.filter(|(name, _)| name.starts_with(prefix)).collect()
    }
}

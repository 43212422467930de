//! Three etcd members, each with its own API server, that live and die with the control-plane instances.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::Method;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::programs::{EtcdAddresses, Programs};
use super::{ApiServer, Health};
use crate::balancer::{self, RoundRobin};
use crate::client::{Client, JSON};
use crate::fleet::Host;
use crate::pki::{Authority, Identity};
use crate::process::Server;
use crate::{Fleet, Locked};

const POLL: Duration = Duration::from_millis(50);
const PROBE_PERIOD: Duration = Duration::from_millis(500);
/// As in the readiness probe that kOps gives an API server.
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);
const FAILURE_THRESHOLD: usize = 3;

/// The members of a lab with a [real quorum](crate::Builder::real_quorum). Dropping it stops them.
pub struct Quorum(Arc<Members>);

struct Members {
    programs: Programs,
    addresses: Vec<EtcdAddresses>,
    all: Vec<Member>,
    fewest_running: Mutex<usize>,
}

struct Member {
    api_server: ApiServer,
    /// Asks only this member's API server.
    client: Client,
    processes: Mutex<Processes>,
}

#[derive(Default)]
struct Processes {
    /// The instance that holds the member's data.
    instance: Option<String>,
    etcd: Option<Server>,
    api_server: Option<Server>,
    /// Whether this etcd process has answered through its API server, and so has joined the others.
    has_joined: bool,
    /// Whether its API server failed the latest probe of `/readyz`.
    fails_readyz: bool,
    starts: usize,
}

impl Quorum {
    /// The fewest members that were running and had joined the others, at any moment so far.
    pub fn fewest_members(&self) -> usize {
        *self.0.fewest_running.locked()
    }

    /// How often each member's etcd has been started, in the order of the control-plane groups.
    pub fn starts(&self) -> Vec<usize> {
        self.0.all.iter().map(|member| member.processes.locked().starts).collect()
    }

    /// Whether the API server on `instance` fails `/readyz`. For about 2 s after its etcd has died, it still
    /// gives the result of its last check.
    pub fn fails_readyz(&self, instance: &str) -> bool {
        let mut all = self.0.all.iter().map(|member| member.processes.locked());
        all.any(|processes| processes.instance.as_deref() == Some(instance) && processes.fails_readyz)
    }

    /// Where each member serves clients without TLS, in the order of the control-plane groups.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        self.0.addresses.iter().map(|addresses| addresses.client).collect()
    }

    pub(super) fn start(
        programs: &Programs,
        api_servers: &[ApiServer],
        addresses: &[EtcdAddresses],
        ca: &Authority,
        admin: &Identity,
    ) -> Result<Self> {
        let member = |api_server: &ApiServer| -> Result<Member> {
            let client = Client::new(api_server.address, ca, Some(admin))?;
            Ok(Member { api_server: api_server.clone(), client, processes: Mutex::default() })
        };
        let members = Arc::new(Members {
            programs: programs.clone(),
            addresses: addresses.into(),
            all: api_servers.iter().map(member).collect::<Result<_>>()?,
            fewest_running: Mutex::new(addresses.len()),
        });
        for index in 0..members.all.len() {
            members.set_running(index, true, true)?;
            tokio::spawn(probe(Arc::downgrade(&members), index));
        }
        Ok(Self(members))
    }

    /// Makes each member follow the instances of one of `groups`.
    pub(crate) fn follow(&self, fleet: &Fleet, groups: Vec<String>) {
        for (index, group) in groups.into_iter().enumerate() {
            tokio::spawn(follow_group(Arc::downgrade(&self.0), index, group, fleet.clone()));
        }
    }

    /// Asks the API server on an instance for `/readyz`, as kOps' sidecar does.
    pub(crate) fn sidecar(&self) -> Sidecar {
        Sidecar(Arc::downgrade(&self.0))
    }

    pub(super) fn ensure_running(&self) -> Result<()> {
        self.0.all.iter().try_for_each(|member| {
            member.processes.locked().etcd.iter_mut().try_for_each(Server::ensure_running)
        })
    }
}

/// See [`Quorum::sidecar`]. It does not keep the members alive.
pub(crate) struct Sidecar(Weak<Members>);

impl Sidecar {
    /// Where the member on `instance` serves with TLS.
    pub fn etcd_of(&self, instance: &str) -> Option<SocketAddr> {
        let members = self.0.upgrade()?;
        let index =
            members.all.iter().position(|it| it.processes.locked().instance.as_deref() == Some(instance))?;
        Some(members.addresses[index].tls)
    }

    /// The status and body of the answer.
    pub async fn readyz(&self, instance: &str) -> (u16, Bytes) {
        let client = self.0.upgrade().and_then(|members| {
            let is_on_it = |member: &&Member| member.processes.locked().instance.as_deref() == Some(instance);
            members.all.iter().find(is_on_it).map(|member| member.client.clone())
        });
        let answer = match client {
            Some(client) => client.exchange(Method::GET, "/readyz", JSON, String::new()).await.ok(),
            None => None,
        };
        answer.unwrap_or((502, Bytes::from_static(b"internal error\n")))
    }
}

impl Members {
    /// Starts or kills a member's two processes. An API server that has exited is started again, as a
    /// kubelet would: it gives up if it finds no etcd at its start.
    fn set_running(&self, index: usize, etcd: bool, api_server: bool) -> Result<()> {
        let member = &self.all[index];
        let mut processes = member.processes.locked();
        let has_exited = processes.api_server.as_mut().is_some_and(|it| it.ensure_running().is_err());
        if !api_server || has_exited {
            member.api_server.health.send_if_modified(|it| std::mem::replace(it, Health::Down) != *it);
            processes.api_server = None;
        }
        let kills_etcd = !etcd && processes.etcd.take().is_some();
        if kills_etcd && member.api_server.is_at_least(Health::Ready) {
            // The lab's own kubelets would hang on this API server until three probes have failed.
            member.api_server.health.send_replace(Health::Listening);
        }
        processes.has_joined &= etcd;
        if etcd && processes.etcd.is_none() {
            processes.etcd = Some(self.programs.etcd(&self.addresses, index)?);
            processes.starts += 1;
        }
        if api_server && processes.api_server.is_none() {
            let (address, etcd) = (member.api_server.address, self.addresses[index].client);
            processes.api_server = Some(self.programs.api_server(address, etcd, index)?);
        }
        drop(processes);
        if kills_etcd {
            let running = self.all.iter().filter(|member| member.processes.locked().has_joined).count();
            let mut fewest = self.fewest_running.locked();
            *fewest = running.min(*fewest);
        }
        Ok(())
    }
}

async fn follow_group(members: Weak<Members>, index: usize, group: String, fleet: Fleet) {
    while let Some(members) = members.upgrade() {
        let member = &members.all[index];
        let host = fleet.hosts().into_iter().find(|it| it.machine.group == group && it.holds_volumes());
        // A new instance takes over only after a turn in which the old one's processes were killed.
        let holder = member.processes.locked().instance.clone();
        let host = host.filter(|host| holder.is_none_or(|holder| holder == host.machine.id));
        let etcd = host.as_ref().is_some_and(Host::runs_etcd);
        let api_server = host.as_ref().is_some_and(Host::runs_api_server);
        if let Err(error) = members.set_running(index, etcd, api_server) {
            eprintln!("lab: could not start the member of {group}: {error:#}");
        }
        let has_joined = {
            let mut processes = member.processes.locked();
            processes.instance = host.as_ref().map(|host| host.machine.id.clone());
            processes.has_joined
        };
        if let Some(host) = host {
            let is_ready = member.api_server.is_at_least(Health::Ready);
            fleet.set_measured(&host.machine.id, has_joined && is_ready, is_ready);
        }
        drop(members);
        sleep(POLL).await;
    }
}

/// Keeps an API server's health up to date.
async fn probe(members: Weak<Members>, index: usize) {
    let mut failures = 0;
    while let Some(client) = members.upgrade().map(|members| members.all[index].client.clone()) {
        let starts = members.upgrade().map(|members| members.all[index].processes.locked().starts);
        let answer = timeout(PROBE_TIMEOUT, client.call(Method::GET, "/readyz", JSON, String::new())).await;
        let passed = matches!(answer, Ok(Ok(_)));
        failures = if passed { 0 } else { failures + 1 };
        let is_listening = passed || TcpStream::connect(client.address()).await.is_ok();

        let Some(members) = members.upgrade() else { return };
        let Member { api_server, processes, .. } = &members.all[index];
        {
            let mut processes = processes.locked();
            // An answer from a process that has been killed since says nothing.
            if processes.api_server.is_some() && Some(processes.starts) == starts {
                processes.fails_readyz = !passed;
                let passed = passed && processes.etcd.is_some();
                processes.has_joined |= passed;
                let stays_ready = failures < FAILURE_THRESHOLD && api_server.is_at_least(Health::Ready);
                api_server.health.send_replace(match is_listening {
                    true if passed || stays_ready => Health::Ready,
                    true => Health::Listening,
                    false => Health::Down,
                });
            }
        }
        drop(members);
        sleep(PROBE_PERIOD).await;
    }
}

/// The way in for the lab itself and for the controllers. Unlike the front, it avoids an API server that
/// has lost its etcd.
pub(super) async fn balance_among_ready(listener: TcpListener, servers: Vec<ApiServer>) {
    let turns = RoundRobin::default();
    balancer::serve(listener, move || {
        let server = turns.next(servers.iter().filter(|server| server.is_at_least(Health::Ready)))?;
        Some((server.address, server.falls_below(Health::Ready)))
    })
    .await;
}

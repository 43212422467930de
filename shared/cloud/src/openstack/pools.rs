//! Octavia's pools. A server leaves one when its member gets the weight 0.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use kops_model::{
    Fault, GroupName,
    cloud::{Backend, BackendState, Balancer},
    shell,
};
use kops_provider::{LoadBalancers, async_trait};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{OpenStack, list, servers::Server};
use crate::{
    MAX_CONCURRENT_CALLS, json, locked,
    rest::{Request, segment, unless_missing},
};

/// Octavia does not say when a member's connections have ended. kOps waits this long too.
const CONNECTION_DRAINING: Duration = Duration::from_secs(20);
/// How often a roll looks for new pools. That costs a call for each pool of the project.
const SEARCH_EVERY: Duration = Duration::from_mins(1);

/// What is known of the project's pools.
#[derive(Debug, Default)]
pub(super) struct Pools {
    /// When the last search ended, or why none has succeeded.
    searched: Option<Result<Instant, Fault>>,
    /// A group keeps a pool while it has no server to find that by.
    of_group: BTreeMap<GroupName, BTreeSet<Balancer>>,
    /// By pool, as they were last read.
    members: BTreeMap<String, Vec<Value>>,
    /// By member, since when it is known to have the weight 0.
    drained_since: BTreeMap<String, Instant>,
    /// By member, the weight that we took away.
    weights: BTreeMap<String, u64>,
}

/// Stands for the pools that could not be listed. Reading it fails, so no decision takes them for none.
fn unknown_pools() -> Balancer {
    Balancer::new("pool", "(not listed)", "")
}

fn id_of(resource: &Value) -> String {
    json::scalar(&resource["id"]).unwrap_or_default()
}

fn port_of(member: &Value) -> Option<u16> {
    member["protocol_port"].as_u64()?.try_into().ok()
}

impl Pools {
    fn state(&mut self, member: &Value) -> BackendState {
        let is_pending =
            json::text(&member["provisioning_status"]).is_some_and(|it| it.starts_with("PENDING"));
        if member["weight"] != 0 || is_pending {
            self.drained_since.remove(&id_of(member));
        }
        if member["weight"] == 0 {
            let since = self.drained_since.entry(id_of(member)).or_insert_with(Instant::now);
            return if since.elapsed() < CONNECTION_DRAINING {
                BackendState::Draining
            } else {
                BackendState::Unused
            };
        }
        match json::text(&member["operating_status"]) {
            _ if member["admin_state_up"] == false => BackendState::Unused,
            Some("ONLINE" | "NO_MONITOR") => BackendState::Healthy,
            _ => BackendState::Unhealthy,
        }
    }
}

impl OpenStack {
    /// The cloud controller names a member like its Node. kOps names the API's after the group, and a
    /// replacement takes that member over with its address.
    fn is_member(&self, member: &Value, server: &Server) -> bool {
        member["name"] == server.name()
            || member["name"] == format!("{}-{}", self.cluster(), server.group())
                && server.addresses("fixed").iter().any(|address| member["address"] == *address)
    }

    /// The pools of each group. Unless `is_repeat`, they are searched for again.
    pub(super) async fn pools_by_group(
        &self,
        servers: &[Server],
        is_repeat: bool,
    ) -> BTreeMap<GroupName, Vec<Balancer>> {
        let is_recent = matches!(locked(&self.pools).searched, Some(Ok(at)) if at.elapsed() < SEARCH_EVERY);
        if self.has_load_balancers && !(is_repeat && is_recent) {
            let result = self.search_pools(servers).await.map(|()| Instant::now());
            let mut pools = locked(&self.pools);
            if result.is_ok() || !matches!(pools.searched, Some(Ok(_))) {
                pools.searched = Some(result);
            }
        }
        let pools = locked(&self.pools);
        if let Some(Err(_)) = pools.searched {
            return self
                .groups
                .specs
                .groups
                .iter()
                .map(|spec| (spec.name.clone(), vec![unknown_pools()]))
                .collect();
        }
        pools.of_group.iter().map(|(group, found)| (group.clone(), found.iter().cloned().collect())).collect()
    }

    async fn search_pools(&self, servers: &[Server]) -> Result<(), Fault> {
        let found = self.pools_with_members(servers).await?;
        let mut pools = locked(&self.pools);
        pools.of_group.values_mut().for_each(|known| known.retain(|it| found.all.contains(&it.id)));
        for pool in &found.own {
            let balancer = Balancer::new(
                "pool",
                json::scalar(&pool["name"]).unwrap_or_else(|| id_of(pool)),
                id_of(pool),
            );
            let is_in_pool =
                |server: &&Server| json::items(&pool["members"]).any(|it| self.is_member(it, server));
            for server in servers.iter().filter(is_in_pool) {
                pools.of_group.entry(server.group()).or_default().insert(balancer.clone());
            }
        }
        Ok(())
    }

    pub(super) async fn pools_with_members(&self, servers: &[Server]) -> Result<FoundPools, Fault> {
        let request = Request::get(format!("list the pools of {} (Octavia)", self.cluster()), "lbaas/pools");
        let pools = list(&self.octavia, request, "pools").await?;
        let all = pools.iter().map(id_of).collect();
        let reads = pools.into_iter().filter(Value::is_object).map(async |mut pool| {
            pool["members"] = self.members(&id_of(&pool)).await?.into();
            Ok::<_, Fault>(pool)
        });
        let mut own: Vec<_> = stream::iter(reads).buffered(MAX_CONCURRENT_CALLS).try_collect().await?;
        own.retain(|pool| {
            json::items(&pool["members"]).any(|it| servers.iter().any(|server| self.is_member(it, server)))
        });
        Ok(FoundPools { all, own })
    }

    /// A pool that is gone has none.
    async fn members(&self, pool: &str) -> Result<Vec<Value>, Fault> {
        let path = format!("lbaas/pools/{}/members", segment(pool));
        let request = Request::get(format!("list the members of the pool {pool} (Octavia)"), path);
        let members = unless_missing(list(&self.octavia, request, "members").await)?.unwrap_or_default();
        locked(&self.pools).members.insert(pool.into(), members.clone());
        Ok(members)
    }

    /// The members that the last reading of `balancer` had for `backends`.
    fn members_for(&self, balancer: &Balancer, backends: &[Backend]) -> Vec<Value> {
        let mut members = locked(&self.pools).members.get(&balancer.id).cloned().unwrap_or_default();
        let servers = locked(&self.servers);
        members.retain(|member| {
            let is_it = |backend: &Backend| {
                backend.port == port_of(member)
                    && servers.iter().any(|it| it.id() == backend.id && self.is_member(member, it))
            };
            backends.iter().any(is_it)
        });
        members
    }

    fn usual_weight(&self, member: &Value) -> u64 {
        locked(&self.pools).weights.get(&id_of(member)).copied().unwrap_or(1)
    }

    async fn set_weight(&self, pool: &Balancer, member: &Value, weight: u64) -> Result<(), Fault> {
        let step = format!("give the member {} of {pool} the weight {weight} (Octavia)", id_of(member));
        let path = format!("lbaas/pools/{}/members/{}", segment(&pool.id), segment(&id_of(member)));
        let request = Request::new(Method::PUT, step, path).json(&json!({"member": {"weight": weight}}));
        unless_missing(self.octavia.write(&request).await).map(drop)
    }
}

/// The result of a search.
pub(super) struct FoundPools {
    /// The ids of the project's pools.
    all: BTreeSet<String>,
    /// Those that have a server of the cluster, with their whole members.
    pub(super) own: Vec<Value>,
}

#[async_trait(?Send)]
impl LoadBalancers for OpenStack {
    async fn backends(&self, balancer: &Balancer) -> Result<Vec<Backend>, Fault> {
        if *balancer == unknown_pools() {
            return locked(&self.pools).searched.clone().transpose().map(|_| Vec::new());
        }
        let members = self.members(&balancer.id).await?;
        let (servers, mut pools) = (locked(&self.servers).clone(), locked(&self.pools));
        let mut backends = Vec::new();
        for member in &members {
            let state = pools.state(member);
            let behind = servers.iter().filter(|server| self.is_member(member, server));
            backends.extend(behind.map(|server| Backend { id: server.id(), port: port_of(member), state }));
        }
        Ok(backends)
    }

    async fn deregister(&self, balancer: &Balancer, backends: &[Backend]) -> Result<(), Fault> {
        for member in self.members_for(balancer, backends) {
            let weight = member["weight"].as_u64().filter(|weight| *weight > 0);
            locked(&self.pools).weights.extend(weight.map(|weight| (id_of(&member), weight)));
            self.set_weight(balancer, &member, 0).await?;
        }
        Ok(())
    }

    async fn register(&self, balancer: &Balancer, backends: &[Backend]) -> Result<(), Fault> {
        self.members(&balancer.id).await?;
        for member in self.members_for(balancer, backends) {
            self.set_weight(balancer, &member, self.usual_weight(&member)).await?;
        }
        Ok(())
    }

    fn register_command(&self, balancer: &Balancer, backends: &[Backend]) -> String {
        let commands = self.members_for(balancer, backends).into_iter().map(|member| {
            let (pool, id, weight) = (shell::quote(&balancer.id), id_of(&member), self.usual_weight(&member));
            format!("openstack loadbalancer member set --wait --weight {weight} {pool} {}", shell::quote(&id))
        });
        Vec::from_iter(commands).join(" && ")
    }
}

//! The API servers behind the front.

use std::sync::Arc;

use anyhow::Result;

use crate::balancer::RoundRobin;
use crate::client::Client;
use crate::pki::Authority;
use crate::servers::{ApiServer, Health, Servers};

pub(super) struct Upstream {
    /// Has the front-proxy certificate, so the API server believes its `X-Remote-User` header.
    pub trusted: Client,
    /// Has no certificate, and passes on the caller's token.
    pub plain: Client,
    server: ApiServer,
}

impl Upstream {
    pub fn ends(&self) -> impl Future<Output = ()> + use<> {
        self.server.falls_below(Health::Listening)
    }
}

pub(super) struct Upstreams {
    all: Vec<Arc<Upstream>>,
    pub turns: RoundRobin,
}

impl Upstreams {
    pub fn new(servers: &Servers, ca: &Authority) -> Result<Self> {
        let upstream = |server: &ApiServer| -> Result<_> {
            let trusted = Client::new(server.address, ca, Some(&servers.front_identity))?;
            let plain = Client::new(server.address, ca, None)?;
            Ok(Arc::new(Upstream { trusted, plain, server: server.clone() }))
        };
        let all = servers.api_servers.iter().map(upstream).collect::<Result<_>>()?;
        Ok(Self { all, turns: RoundRobin::default() })
    }

    /// The server for a new connection, if any listens.
    pub fn next(&self) -> Option<Arc<Upstream>> {
        self.turns.next(self.all.iter().filter(|it| it.server.is_at_least(Health::Listening))).cloned()
    }
}

//! Moves on to a name's next address after a timeout.
//!
//! The SDK's client tries the next address when one refuses the connection. On one that drops packets it
//! spends its whole deadline, and every retry would begin with the same one.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use aws_smithy_runtime_api::client::dns::{DnsFuture, ResolveDns, ResolveDnsError, SharedDnsResolver};

/// The system's resolver.
#[derive(Debug)]
pub(crate) struct SystemResolver;

impl ResolveDns for SystemResolver {
    fn resolve_dns<'a>(&'a self, name: &'a str) -> DnsFuture<'a> {
        DnsFuture::new(async move {
            let found = tokio::net::lookup_host((name, 0)).await.map_err(ResolveDnsError::new)?;
            Ok(found.map(|address| address.ip()).collect())
        })
    }
}

/// Resolves the name of one endpoint, and chooses the address to begin with. Clones share the choice.
#[derive(Debug, Clone)]
pub(crate) struct Addresses {
    resolver: SharedDnsResolver,
    turn: Arc<AtomicUsize>,
}

impl Addresses {
    pub(crate) fn new(resolver: SharedDnsResolver) -> Self {
        Self { resolver, turn: Arc::default() }
    }

    /// How often we have moved on.
    pub(crate) fn turn(&self) -> usize {
        self.turn.load(Ordering::Relaxed)
    }

    /// Notes the timeout of a request that began in `turn`. Requests that fail together move on only once.
    pub(crate) fn timed_out(&self, turn: usize) {
        self.turn.fetch_max(turn + 1, Ordering::Relaxed);
    }
}

impl ResolveDns for Addresses {
    fn resolve_dns<'a>(&'a self, name: &'a str) -> DnsFuture<'a> {
        DnsFuture::new(async move {
            let mut addresses = self.resolver.resolve_dns(name).await?;
            let (turn, count) = (self.turn(), addresses.len());
            if turn > 0 && count > 1 {
                // Sorted, since a DNS server may shuffle its answers.
                addresses.sort();
                addresses.rotate_left(turn % count);
            }
            Ok(addresses)
        })
    }
}

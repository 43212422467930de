//! Moves on to a name's next address after a timeout.
//!
//! The SDK's client tries the next address when one refuses the connection. But if an address drops
//! packets, the client waits for its whole deadline, and every retry would begin with the same address.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use aws_smithy_runtime_api::client::dns::{DnsFuture, ResolveDns, ResolveDnsError, SharedDnsResolver};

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
    skipped: Arc<AtomicUsize>,
}

impl Addresses {
    pub(crate) fn new(resolver: SharedDnsResolver) -> Self {
        Self { resolver, skipped: Arc::default() }
    }

    /// How many addresses have been skipped after a timeout.
    pub(crate) fn skipped(&self) -> usize {
        self.skipped.load(Ordering::Relaxed)
    }

    /// Skips an address. `skipped` is the count from when the request began, so that requests which time
    /// out together skip only one.
    pub(crate) fn timed_out(&self, skipped: usize) {
        self.skipped.fetch_max(skipped + 1, Ordering::Relaxed);
    }
}

impl ResolveDns for Addresses {
    fn resolve_dns<'a>(&'a self, name: &'a str) -> DnsFuture<'a> {
        DnsFuture::new(async move {
            let mut addresses = self.resolver.resolve_dns(name).await?;
            let (skipped, count) = (self.skipped(), addresses.len());
            if skipped > 0 && count > 1 {
                // Sorted, since a DNS server may shuffle its answers.
                addresses.sort();
                addresses.rotate_left(skipped % count);
            }
            Ok(addresses)
        })
    }
}

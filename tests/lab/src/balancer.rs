//! A TCP load balancer.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};

/// Takes turns among whatever is on offer.
#[derive(Default)]
pub(crate) struct RoundRobin(AtomicUsize);

impl RoundRobin {
    pub fn set_turn(&self, turn: usize) {
        self.0.store(turn, Ordering::Relaxed);
    }

    pub fn next<T>(&self, offered: impl Iterator<Item = T>) -> Option<T> {
        let offered: Vec<_> = offered.collect();
        let turn = self.0.fetch_add(1, Ordering::Relaxed).checked_rem(offered.len())?;
        offered.into_iter().nth(turn)
    }
}

/// Passes each connection to the target that `pick` returns, until the future that comes with it ends.
/// Like a network load balancer, it tries no second target.
pub(crate) async fn serve<Cut>(listener: TcpListener, pick: impl Fn() -> Option<(SocketAddr, Cut)>)
where
    Cut: Future<Output = ()> + Send + 'static,
{
    while let Ok((mut client, _)) = listener.accept().await {
        let Some((target, cut)) = pick() else { continue };
        tokio::spawn(async move {
            let pass_on = async {
                let mut server = TcpStream::connect(target).await?;
                client.set_nodelay(true)?;
                server.set_nodelay(true)?;
                copy_bidirectional(&mut client, &mut server).await
            };
            tokio::select! {
                _ = pass_on => {}
                () = cut => {}
            }
        });
    }
}

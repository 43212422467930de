//! Accepts, refuses, stalls and resets connections, as the `Switch` says.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;

use super::port_forward::Tunnel;
use super::upstream::Upstream;
use super::{ApiState, Conditions, Relay, Switch};
use crate::Locked;

pub(super) const OTHER_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// Returns the port, and a view of the conditions that the listener has acted on.
pub(super) fn start(switch: &Switch, relay: Arc<Relay>) -> Result<(u16, watch::Receiver<Conditions>)> {
    // A socket that is bound but never listens refuses connections, and keeps the port from others.
    let holder = bind(Ipv4Addr::LOCALHOST, 0)?;
    let port = holder.local_addr()?.port();
    let holders = (holder, bind(OTHER_ADDRESS, port).ok());
    let mut listener = Some((Ipv4Addr::LOCALHOST, listen(Ipv4Addr::LOCALHOST, port)?));
    let mut conditions = switch.0.subscribe();
    let (applied, view) = watch::channel(switch.now());
    tokio::spawn(async move {
        let _holders = holders;
        loop {
            let now = *conditions.borrow_and_update();
            let wanted = (now.state() != ApiState::Refuse).then_some(now.address);
            if listener.as_ref().map(|(address, _)| *address) != wanted {
                listener = wanted.and_then(|address| Some((address, listen(address, port).ok()?)));
            }
            if listener.is_some() == wanted.is_some() {
                applied.send_replace(now);
            }
            tokio::select! {
                biased;
                _ = conditions.changed() => {}
                Some((tcp, _)) = async { listener.as_ref()?.1.accept().await.ok() } => {
                    tokio::spawn(supervise(tcp, now, conditions.clone(), relay.clone()));
                }
            }
        }
    });
    Ok((port, view))
}

fn bind(address: Ipv4Addr, port: u16) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseport(true)?;
    socket.bind((address, port).into())?;
    Ok(socket)
}

fn listen(address: Ipv4Addr, port: u16) -> io::Result<TcpListener> {
    bind(address, port)?.listen(1024)
}

async fn supervise(
    mut tcp: TcpStream,
    born: Conditions,
    mut conditions: watch::Receiver<Conditions>,
    relay: Arc<Relay>,
) {
    if let Some(upstream) = relay.upstreams.next() {
        let mut server_ends = pin!(upstream.ends());
        let mut serving = pin!(serve(&mut tcp, relay, upstream));
        loop {
            let now = *conditions.borrow_and_update();
            if now.cuts != born.cuts || now.state() == ApiState::Reset {
                break;
            }
            tokio::select! {
                biased;
                _ = conditions.changed() => {}
                () = &mut server_ends => break,
                _ = &mut serving, if now.state() != ApiState::Hang && now.address == born.address => return,
            }
        }
    }
    // Closing now sends a reset.
    let _ = tcp.set_zero_linger();
}

async fn serve(tcp: &mut TcpStream, relay: Arc<Relay>, upstream: Arc<Upstream>) -> Result<()> {
    tcp.set_nodelay(true)?;
    let acceptor = relay.tls.locked().clone();
    let tls = acceptor.accept(tcp).await?;
    let chain: Arc<[_]> = tls.get_ref().1.peer_certificates().unwrap_or_default().into();
    let tunnel = Arc::new(OnceLock::<Tunnel>::new());
    let service = service_fn(|request| {
        let (relay, chain, upstream, tunnel) =
            (relay.clone(), chain.clone(), upstream.clone(), tunnel.clone());
        async move {
            let mut answer = relay.answer(request, &chain, &upstream).await;
            if let Some(asked) = answer.extensions_mut().remove() {
                _ = tunnel.set(asked);
            }
            Ok::<_, Infallible>(answer)
        }
    });
    let connection = http1::Builder::new().serve_connection(TokioIo::new(tls), service);
    let mut tls = connection.without_shutdown().await?.io.into_inner();
    match tunnel.get() {
        Some(tunnel) => tunnel.run(tls).await,
        None => Ok(tls.shutdown().await?),
    }
}

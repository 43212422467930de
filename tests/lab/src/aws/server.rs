//! The HTTP server and the clock. They have their own thread, so a test that blocks cannot stall them.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures::StreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use super::wire::Request;
use super::{Reachability, SharedWorld};

const TICK: Duration = Duration::from_millis(25);
const BACKLOG: u32 = 1024;

type Body = UnsyncBoxBody<Bytes, Infallible>;
type Command = (Reachability, SyncSender<()>);

/// Dropping this closes the command channel, which ends the thread.
pub(super) struct Server {
    pub address: SocketAddr,
    commands: mpsc::UnboundedSender<Command>,
}

impl Server {
    pub async fn start(world: SharedWorld) -> anyhow::Result<Self> {
        // Bound but never listening: it keeps the port ours while connections are refused.
        let reservation = bind((Ipv4Addr::LOCALHOST, 0).into()).context("could not find a free port")?;
        let address = reservation.local_addr()?;
        let (commands, inbox) = mpsc::unbounded_channel();
        let (report, started) = oneshot::channel();
        std::thread::Builder::new().name("aws".into()).spawn(move || {
            let _reservation = reservation;
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(async {
                    match listen(address) {
                        Ok(listener) => {
                            drop(report.send(Ok(())));
                            run(world, address, listener, inbox).await;
                        }
                        Err(error) => drop(report.send(Err(error))),
                    }
                }),
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        started.await?.context("could not start the simulated AWS")?;
        Ok(Self { address, commands })
    }

    pub fn set_reachability(&self, reachability: Reachability) {
        let (done, wait) = sync_channel(1);
        drop(self.commands.send((reachability, done)));
        wait.recv_timeout(Duration::from_secs(30)).expect("the simulated AWS has stopped or is stuck");
    }
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(cfg!(not(target_os = "linux")))?;
    socket.bind(address)?;
    Ok(socket)
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    bind(address)?.listen(BACKLOG)
}

async fn run(
    world: SharedWorld,
    address: SocketAddr,
    listener: TcpListener,
    mut inbox: mpsc::UnboundedReceiver<Command>,
) {
    let mut listener = Some(listener);
    let mut connections = JoinSet::new();
    let (hanging, _) = watch::channel(false);
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => world.with(|_| ()),
            Some(_) = connections.join_next() => {}
            Some(stream) = accept(listener.as_ref()) => {
                connections.spawn(serve(world.clone(), stream, hanging.subscribe()));
            }
            command = inbox.recv() => {
                let Some((reachability, done)) = command else { return };
                hanging.send_replace(reachability == Reachability::Hang);
                if reachability == Reachability::Refuse {
                    listener = None;
                    connections.shutdown().await;
                } else if listener.is_none() {
                    listener = Some(listen(address).expect("the port is reserved"));
                }
                let _ = done.send(());
            }
        }
    }
}

async fn accept(listener: Option<&TcpListener>) -> Option<TcpStream> {
    listener?.accept().await.ok().map(|(stream, _)| stream)
}

async fn serve(world: SharedWorld, stream: TcpStream, hanging: watch::Receiver<bool>) {
    let _ = stream.set_nodelay(true);
    let service = hyper::service::service_fn(|request| respond(&world, request, *hanging.borrow()));
    // A client that goes away is no fault of the server's.
    let _ = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
}

async fn respond(
    world: &SharedWorld,
    request: http::Request<Incoming>,
    hang: bool,
) -> anyhow::Result<http::Response<Body>> {
    let (head, body) = request.into_parts();
    let request = Request { head, body: body.collect().await?.to_bytes() };
    if hang {
        std::future::pending::<()>().await;
    }
    let latency = world.with(|world| world.faults.latency);
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    let (reply, speed) = world.with(|world| (world.handle(&request), world.bytes_per_second));
    let mut response = http::Response::builder().status(reply.status);
    for (name, value) in reply.headers {
        response = response.header(name, value);
    }
    let body = match speed {
        Some(bytes_per_second) => throttled_body(&reply.body, bytes_per_second),
        None => Full::new(reply.body.into()).boxed_unsync(),
    };
    Ok(response.body(body)?)
}

fn throttled_body(body: &[u8], bytes_per_second: usize) -> Body {
    let pieces: Vec<_> = body.chunks((bytes_per_second / 20).max(1)).map(Bytes::copy_from_slice).collect();
    let frames = futures::stream::iter(pieces).then(move |piece| async move {
        tokio::time::sleep(Duration::from_secs_f64(piece.len() as f64 / bytes_per_second as f64)).await;
        Ok(Frame::data(piece))
    });
    StreamBody::new(frames).boxed_unsync()
}

//! The HTTP server. It has its own thread, so a test that blocks cannot stall it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;

use super::World;
use super::wire::Request;
use crate::Locked;

pub(super) struct Server {
    pub address: SocketAddr,
    /// Dropping it ends the thread.
    _alive: oneshot::Sender<()>,
}

impl Server {
    pub fn start(world: Arc<Mutex<World>>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (address, (alive, dropped)) = (listener.local_addr()?, oneshot::channel());
        std::thread::Builder::new().name("cloud".into()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                tokio::select! { result = accept(listener, world) => result, _ = dropped => Ok(()) }
            })
        })?;
        Ok(Self { address, _alive: alive })
    }
}

async fn accept(listener: TcpListener, world: Arc<Mutex<World>>) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let world = world.clone();
        let service = hyper::service::service_fn(move |request| respond(world.clone(), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn respond(
    world: Arc<Mutex<World>>,
    request: http::Request<Incoming>,
) -> Result<http::Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let request = Request::new(head, body.collect().await?.to_bytes());
    let reply = world.locked().handle(&request);
    let mut response = http::Response::builder().status(reply.status);
    for (name, value) in reply.headers {
        response = response.header(name, value);
    }
    Ok(response.body(Full::new(reply.body.into()))?)
}

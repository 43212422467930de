//! Plays the kubelet's side of a port-forward over a WebSocket, to an etcd member.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use futures::{SinkExt, StreamExt};
use http::Uri;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{Message, protocol::Role};

use crate::objects::SYSTEM_PODS;

pub(super) const PROTOCOL: &str = "v4.channel.k8s.io";
const DATA: u8 = 0;
const ERROR: u8 = 1;

/// The Node and the port, if `uri` asks for a port-forward to an etcd-manager pod.
pub(super) fn target(uri: &Uri) -> Option<(String, u16)> {
    let pod = uri.path().strip_prefix(SYSTEM_PODS)?.strip_suffix("/portforward")?;
    let (_etcd, node) = pod.strip_prefix("/etcd-manager-")?.split_once('-')?;
    let (_, port) = form_urlencoded::parse(uri.query()?.as_bytes()).find(|(name, _)| name == "ports")?;
    Some((node.into(), port.parse().ok()?))
}

#[derive(Clone, Copy)]
pub(super) struct Tunnel {
    pub port: u16,
    /// `None` if nothing listens on that port.
    pub to: Option<SocketAddr>,
}

impl Tunnel {
    /// Each message begins with its channel, and the first on each channel names the port.
    pub async fn run(self, client: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        let mut socket = WebSocketStream::from_raw_socket(client, Role::Server, None).await;
        let message = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
        for channel in [DATA, ERROR] {
            socket.send(message(channel, &self.port.to_le_bytes())).await?;
        }
        let Ok(mut etcd) = async { anyhow::Ok(TcpStream::connect(self.to.context("closed")?).await?) }.await
        else {
            let port = self.port;
            let error = format!(
                "error forwarding port {port}: dial tcp4 127.0.0.1:{port}: connect: connection refused"
            );
            socket.send(message(ERROR, error.as_bytes())).await?;
            socket.close(None).await?;
            // Closing the connection with unread data would reset it, and the client could miss the error.
            while let Some(Ok(_)) = socket.next().await {}
            return Ok(());
        };
        etcd.set_nodelay(true)?;
        let mut buffer = vec![0; 32 << 10];
        loop {
            tokio::select! {
                received = socket.next() => match received.transpose()? {
                    Some(Message::Binary(bytes)) => etcd.write_all(&bytes[1..]).await?,
                    _ => return Ok(()),
                },
                read = etcd.read(&mut buffer) => match read? {
                    0 => return Ok(socket.close(None).await?),
                    length => socket.send(message(DATA, &buffer[..length])).await?,
                },
            }
        }
    }
}

//! Calls against small servers that answer what the lab's AWS never would.

mod network;
mod readings;
pub(crate) mod server;

use std::sync::Arc;

use super::{Aws, Clients};
use crate::Session;
use server::Server;

const REGION: &str = "eu-west-1";

async fn session(server: &Server) -> Session {
    Session::load().await.unwrap().elsewhere(&format!("http://{}", server.address), "key", "secret")
}

/// Clients for the cluster `c`.
async fn aws(server: &Server) -> Arc<Clients> {
    Aws::for_name(&session(server).await, "c", REGION).await.unwrap().0
}

fn action(request: &str) -> &str {
    request.split_once("Action=").unwrap().1.split('&').next().unwrap()
}

/// An answer from EC2.
fn ec2(request: &str, body: &str) -> (u16, String) {
    (200, format!("<{0}Response>{body}</{0}Response>", action(request)))
}

/// An answer from Auto Scaling or load balancing.
fn result(request: &str, body: &str) -> (u16, String) {
    ec2(request, &format!("<{0}Result>{body}</{0}Result>", action(request)))
}

fn error(status: u16, code: &str) -> (u16, String) {
    (status, format!("<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"))
}

//! An API name with two addresses, of which the first drops packets.
//!
//! A preloaded library gives the name its addresses, for the plugin alone.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
    process::Command,
    time::Duration,
};

use kops_lab::Lab;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};

use super::{Environment, kubernetes::kubeconfig};
use crate::plugin::{Launch, kubectl, roll};

/// A listener whose backlog is full, so that further attempts to connect get no answer.
fn drop_packets_at(address: SocketAddr) -> (TcpListener, Vec<TcpStream>) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(address).unwrap();
    let listener = socket.listen(1).unwrap();
    let mut waiting = Vec::new();
    loop {
        match TcpStream::connect_timeout(&address, Duration::from_secs(1)) {
            Ok(stream) => waiting.push(stream),
            Err(error) if error.kind() == ErrorKind::TimedOut => return (listener, waiting),
            Err(error) => panic!("{address} should stay silent: {error}"),
        }
        assert!(waiting.len() < 100, "the backlog does not fill");
    }
}

#[test]
fn the_second_address_is_used_when_the_first_drops_packets() {
    let lab = Lab::builder().workers("nodes", 1).start();
    let port = lab.front().port();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _dead = runtime.block_on(async { drop_packets_at(([127, 0, 0, 3], port).into()) });

    let resolver = lab.home().join("two_addresses.so");
    let mut compile = Command::new("cc");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/access/two_addresses.c");
    compile.args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&resolver);
    compile.run().exits(0);
    let config = kubeconfig(&lab, |config| {
        let cluster = &mut config["clusters"][0]["cluster"];
        cluster["server"] = json!(format!("https://two.test:{port}"));
        cluster["tls-server-name"] = json!("localhost");
    });
    let run = |command: Command| command.with("KUBECONFIG", &config).with("LD_PRELOAD", &resolver).run();

    run(kubectl(&lab, "kops-validate --use-kubeconfig --wait 90s --interval 200ms")).exits(0);
    run(kubectl(&lab, &format!("kops-validate --admin --api-server two.test:{port}"))).exits(0);
    let old = lab.instances("nodes");
    lab.outdate("nodes");
    run(roll(&lab, "--use-kubeconfig")).exits(0);
    assert!(!lab.instances("nodes").contains(&old[0]));
    lab.recorder().assert_no_violations();
}

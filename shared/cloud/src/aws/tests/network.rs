//! Slow links, dead addresses, wrong clocks and throttling.

use std::{
    io::{Read, Write},
    sync::atomic::{AtomicUsize, Ordering},
    thread::sleep,
    time::Duration,
};

use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_types::error::ErrorMetadata;
use kops_model::FaultKind;

use super::*;
use crate::aws::client::{download::IDLE_TIMEOUT, identity::provider_failure};

const NO_VOLUMES: &str = "<DescribeVolumesResponse><volumeSet/></DescribeVolumesResponse>";

#[tokio::test]
async fn an_answer_that_falls_silent_halfway_is_asked_for_again() {
    let calls = AtomicUsize::new(0);
    let server = Server::raw(move |_, stream| {
        let (first, second) = NO_VOLUMES.split_at(10);
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{first}", NO_VOLUMES.len())?;
        if calls.fetch_add(1, Ordering::SeqCst) == 0 {
            sleep(IDLE_TIMEOUT * 2);
        }
        stream.write_all(second.as_bytes())
    });
    assert_eq!(aws(&server).await.etcd_volume_holders().await.unwrap().len(), 0);
    assert_eq!(server.requests("DescribeVolumes").len(), 2);
}

#[tokio::test]
async fn the_sdk_s_calls_take_gzip_too() {
    let server = Server::raw(|request, stream| {
        let refreshes = "<InstanceRefreshes><member><InstanceRefreshId>r</InstanceRefreshId>\
                         <Status>Pending</Status></member></InstanceRefreshes>";
        let (text, mut packed) = (result(request, refreshes).1, Vec::new());
        flate2::read::GzEncoder::new(text.as_bytes(), Default::default()).read_to_end(&mut packed)?;
        write!(
            stream,
            "HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: {}\r\n\r\n",
            packed.len()
        )?;
        stream.write_all(&packed)
    });
    assert_eq!(aws(&server).await.active_refresh("a.c").await.unwrap().unwrap(), "r (Pending)");
    assert_eq!(server.requests("accept-encoding: gzip").len(), 1);
}

/// Only Linux has more than one loopback address.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_name_s_second_address_is_used_when_the_first_drops_packets() {
    use std::net::{IpAddr, SocketAddr, TcpStream};

    use aws_smithy_runtime_api::client::dns::{DnsFuture, ResolveDns, SharedDnsResolver};

    #[derive(Debug)]
    struct Fixed([IpAddr; 2]);
    impl ResolveDns for Fixed {
        fn resolve_dns<'a>(&'a self, _: &'a str) -> DnsFuture<'a> {
            DnsFuture::ready(Ok(self.0.to_vec()))
        }
    }

    let server = Server::start(|_| (200, NO_VOLUMES.into()));
    // A listener whose queue is full drops what else arrives.
    let (dead, socket) =
        (SocketAddr::from(([127, 0, 0, 2], server.address.port())), tokio::net::TcpSocket::new_v4().unwrap());
    socket.bind(dead).unwrap();
    let _listener = socket.listen(1).unwrap();
    let connect = || TcpStream::connect_timeout(&dead, Duration::from_millis(300)).ok();
    let _queue: Vec<_> = std::iter::from_fn(connect).take(100).collect();

    let mut session = Session::load().await.unwrap();
    session.transport.resolver = SharedDnsResolver::new(Fixed([dead.ip(), server.address.ip()]));
    let session = session.elsewhere(&format!("http://localhost:{}", dead.port()), "key", "secret");
    Aws::for_name(&session, "c", REGION).await.unwrap().0.etcd_volume_holders().await.unwrap();
}

/// Refuses all that is not signed on the first day of 2040, and all that is if `wrong_key`.
fn in_2040(wrong_key: bool) -> Server {
    Server::raw(move |request, stream| {
        let accepted = !wrong_key && request.contains("x-amz-date: 20400101T");
        let (status, body) = if accepted { ec2(request, "") } else { error(401, "AuthFailure") };
        let head = "connection: close\r\ndate: Sun, 01 Jan 2040 12:00:00 GMT";
        write!(stream, "HTTP/1.1 {status} X\r\n{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    })
}

#[tokio::test]
async fn a_write_that_is_refused_for_its_time_is_not_repeated_and_the_next_one_passes() {
    let server = in_2040(false);
    let aws = aws(&server).await;
    assert_eq!(aws.terminate(&"i-1".into()).await.unwrap_err().kind, FaultKind::Transient);
    assert_eq!(server.requests("TerminateInstances").len(), 1);
    aws.terminate(&"i-1".into()).await.unwrap();
}

#[tokio::test]
async fn a_wrong_key_is_still_called_wrong_when_the_clock_is_too() {
    let server = in_2040(true);
    assert_eq!(aws(&server).await.etcd_volume_holders().await.unwrap_err().kind, FaultKind::Credentials);
    assert_eq!(server.requests("DescribeVolumes").len(), 2);
}

#[tokio::test]
async fn launch_times_are_given_by_this_machine_s_clock() {
    let server = Server::raw(|_, stream| {
        let body = "<DescribeInstancesResponse><reservationSet><item><instancesSet><item>\
            <instanceId>i-1</instanceId><instanceState><name>running</name></instanceState>\
            <launchTime>2020-01-01T11:00:00Z</launchTime>\
            </item></instancesSet></item></reservationSet></DescribeInstancesResponse>";
        let head = "HTTP/1.1 200 OK\r\ndate: Wed, 01 Jan 2020 12:00:00 GMT";
        write!(stream, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    });
    let launched = aws(&server).await.list_instances().await.unwrap().instances[0].launched;
    assert!(matches!(jiff::Timestamp::now().duration_since(launched).as_mins(), 59..=61), "{launched}");
}

#[tokio::test]
async fn an_optional_read_that_keeps_failing_is_given_up_as_a_failure() {
    let server = Server::start(|_| error(500, "InternalFailure"));
    assert_eq!(aws(&server).await.active_refresh("a.c").await.unwrap_err().kind, FaultKind::Transient);
    assert_eq!(server.requests("DescribeInstanceRefreshes").len(), 4);
}

#[test]
fn a_throttled_source_of_credentials_is_waited_for_and_a_denial_is_not() {
    let failure = |code| {
        provider_failure(
            "what",
            &CredentialsError::provider_error(ErrorMetadata::builder().code(code).build()),
            "advice",
        )
    };
    assert!(failure("Throttling").kind == FaultKind::Transient && failure("Throttling").is_throttling());
    assert_eq!(failure("AccessDenied").kind, FaultKind::Credentials);
}

/// The SDK's error types for this come from two crates, of which we must link the same versions.
#[tokio::test]
async fn an_endpoint_that_the_sdk_cannot_use_is_not_taken_for_a_network_error() {
    let server = Server::start(|request| result(request, ""));
    let session = session(&server).await;
    let config = || session.config(REGION).into_builder();
    for config in [config().use_fips(true), config().endpoint_url("not a URL")] {
        let request = aws_sdk_autoscaling::Client::new(&config.build()).describe_warm_pool();
        let failure = session.read("step", || request.clone().send()).await.unwrap_err();
        assert_eq!(failure.kind, FaultKind::Rejected, "{failure}");
    }
}

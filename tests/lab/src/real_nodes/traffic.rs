//! Requests to an application on real nodes, through its Service and through a load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::RealNodes;
use crate::aws::{Aws, TargetState};
use crate::balancer::{self, RoundRobin};
use crate::{Fleet, Locked, Machine, Object, or_panic};

const PER_SECOND: u32 = 20;
/// Traffic stops by itself after this long.
const LONGEST: Duration = Duration::from_mins(15);
const TIMEOUT: Duration = Duration::from_secs(5);
/// The load balancer learns of a change to its target group this much later, at most.
const BALANCER_LAG: Duration = Duration::from_secs(1);

/// For each request, how long its answer took or why it was dropped.
type Answers = Vec<Result<Duration>>;

/// Requests that are being sent: 20 a second by each way, each on a new connection and never repeated.
pub struct Traffic {
    stop: Arc<AtomicBool>,
    senders: Vec<(&'static str, JoinHandle<Result<Answers>>)>,
}

/// What became of the requests.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tally {
    /// How many were sent.
    pub sent: usize,
    /// How many got no complete answer with the status 200 in 5 s.
    pub dropped: usize,
    /// Those, by their way and error.
    pub causes: BTreeMap<String, usize>,
    /// The longest time that one of the others took.
    pub slowest: Duration,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} requests dropped", self.dropped, self.sent)?;
        write!(f, "; the slowest answer took {} ms", self.slowest.as_millis())?;
        self.causes.iter().try_for_each(|(cause, count)| write!(f, "\n  {count} {cause}"))
    }
}

impl Traffic {
    /// Sends no more, and waits for the requests that are under way.
    pub fn stop(self) -> Tally {
        self.stop.store(true, Ordering::SeqCst);
        let mut tally = Tally::default();
        for (way, sender) in self.senders {
            let outcomes = or_panic(sender.join().unwrap_or_else(|_| Err(anyhow!("the sender panicked"))));
            tally.sent += outcomes.len();
            for outcome in outcomes {
                match outcome {
                    Ok(took) => tally.slowest = tally.slowest.max(took),
                    Err(error) => {
                        tally.dropped += 1;
                        *tally.causes.entry(format!("through {way}: {error:#}")).or_default() += 1;
                    }
                }
            }
        }
        tally
    }
}

/// Starts requests to the cluster IP of `service` from the node `client`, and to its node port through a
/// load balancer for the target group `arn`. Returns once both ways have answered.
pub(crate) async fn send(
    nodes: &RealNodes,
    aws: &Aws,
    service: &Value,
    client: &str,
    arn: String,
) -> Result<Traffic> {
    let number = |key: &str| service["spec"]["ports"][0][key].as_u64().with_context(|| format!("no {key}"));
    let cluster_ip: Ipv4Addr = service["spec"]["clusterIP"].text().parse()?;
    let through_service = SocketAddr::from((cluster_ip, number("port")?.try_into()?));
    let node_port = number("nodePort")?.try_into()?;
    ensure!(
        *nodes.traffic_port.get_or_init(|| node_port) == node_port,
        "a lab has one load-balanced Service"
    );
    let through_balancer = start_balancer(aws.clone(), arn, node_port).await?;

    let stop = Arc::new(AtomicBool::new(false));
    let (answering, has_answered) = std::sync::mpsc::channel::<()>();
    let mut senders = Vec::new();
    for (way, address, machine) in [
        ("the Service", through_service, Some(nodes.machine(client)?)),
        ("the load balancer", through_balancer, None),
    ] {
        let (stop, answering) = (stop.clone(), answering.clone());
        let sender = thread::spawn(move || {
            machine.map_or(Ok(()), |machine| machine.enter_network())?;
            wait_until_answering(address)?;
            drop(answering);
            Ok(send_until(&stop, address))
        });
        senders.push((way, sender));
    }
    drop(answering);
    _ = spawn_blocking(move || has_answered.recv()).await?;
    Ok(Traffic { stop, senders })
}

/// Waits for enough answers in a row that every node and pod has had its turn.
fn wait_until_answering(address: SocketAddr) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while let Err(error) = (0..30).try_for_each(|_| get(address, "/").map(drop)) {
        ensure!(Instant::now() < deadline, "{address} does not answer: {error:#}");
        thread::sleep(Duration::from_millis(500));
    }
    Ok(())
}

/// Each request has a thread, so that one which hangs does not hold back the next.
fn send_until(stop: &AtomicBool, address: SocketAddr) -> Vec<Result<Duration>> {
    let (began, outcomes) = (Instant::now(), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        let mut due = began;
        while !stop.load(Ordering::SeqCst) && began.elapsed() < LONGEST {
            scope.spawn(|| {
                let outcome = get(address, "/");
                outcomes.locked().push(outcome);
            });
            due += Duration::from_secs(1) / PER_SECOND;
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    });
    std::mem::take(&mut outcomes.locked())
}

/// Returns how long the request took. Fails unless the answer is a 200, whole and in time.
pub(super) fn get(address: SocketAddr, path: &str) -> Result<Duration> {
    let began = Instant::now();
    let mut connection = TcpStream::connect_timeout(&address, TIMEOUT)?;
    connection.set_read_timeout(Some(TIMEOUT))?;
    connection.write_all(format!("GET {path} HTTP/1.0\r\nHost: lab\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    match connection.read_to_string(&mut answer) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("no answer"),
        outcome => outcome?,
    };
    ensure!(
        answer.split(' ').nth(1) == Some("200"),
        "answered {:?}",
        answer.lines().next().unwrap_or_default()
    );
    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
    let length = format!("Content-Length: {}", body.len());
    ensure!(head.lines().any(|header| header.eq_ignore_ascii_case(&length)), "the answer was cut short");
    ensure!(began.elapsed() < TIMEOUT, "the answer came late");
    Ok(began.elapsed())
}

/// Passes connections to the healthy targets of a simulated target group. Returns where it listens.
async fn start_balancer(aws: Aws, arn: String, port: u16) -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    let (update, targets) = tokio::sync::watch::channel(Vec::new());
    let read_targets = move || {
        aws.with(|world| {
            let healthy =
                world.balancers[&arn].targets.iter().filter(|(_, it)| it.state == TargetState::Healthy);
            healthy.map(|(id, _)| SocketAddr::from((world.instances[id].private_ip, port))).collect()
        })
    };
    tokio::spawn(async move {
        while let Ok(healthy) = spawn_blocking(read_targets.clone()).await {
            update.send_replace(healthy);
            sleep(BALANCER_LAG).await;
        }
    });
    let turns = RoundRobin::default();
    let pick = move || Some((turns.next(targets.borrow().iter().copied())?, std::future::pending()));
    tokio::spawn(balancer::serve(listener, pick));
    Ok(address)
}

/// The machines that pass a load balancer's health check, or have passed it.
///
/// As in a target group by default, it asks the port that the traffic goes to. kube-proxy's own `/healthz`
/// would not do: that passes before the node has any Service.
pub(crate) fn health_checks(nodes: &RealNodes, fleet: &Fleet, passed: &BTreeSet<String>) -> BTreeSet<String> {
    let port = nodes.traffic_port.get();
    let passes = |machine: &Machine| match (port, machine.address.parse::<Ipv4Addr>()) {
        (Some(port), Ok(ip)) => get((ip, *port).into(), "/").is_ok(),
        _ => true,
    };
    let running = fleet.hosts().into_iter().map(|host| host.machine);
    let running = running.filter(|machine| nodes.machine(&machine.id).is_ok());
    running
        .filter(|machine| passed.contains(&machine.id) || passes(machine))
        .map(|machine| machine.id)
        .collect()
}

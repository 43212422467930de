//! Starts, stops and kills runs of the real planner and executor in one simulated world.

use std::{
    cell::{Cell, RefCell, RefMut},
    time::Duration,
};

use kops_roll::{
    Clients, Depth, Plan, PlanError, Policy,
    event::{Event, Outcome, Summary},
    report::DetailedEvent,
    steering::{Ask, Request, RequestError, send_request},
};
use tokio::time::{Instant, sleep};

use crate::{
    client::{Client, Operator},
    faults::Faults,
    world::{MINUTE, Ms, World, timestamp},
    write_logs,
};

pub async fn pause(delay: Ms) {
    sleep(Duration::from_millis(delay as u64)).await;
}

/// How a process ended.
#[derive(Debug)]
pub enum End {
    Unplanned(PlanError),
    Killed,
    Finished(Summary),
}

pub struct Ran {
    pub end: End,
    pub events: Vec<(Ms, Event)>,
    pub detailed_events: Vec<(Ms, DetailedEvent)>,
    pub got_ctrl_c: bool,
}

impl Ran {
    pub fn is_partial(&self) -> bool {
        matches!(self.detailed_events.last(), Some((_, DetailedEvent::Finished(report))) if report.is_partial)
    }

    pub fn outcome(&self) -> Option<Outcome> {
        if let End::Finished(summary) = &self.end { Some(summary.outcome) } else { None }
    }
}

pub struct Sim {
    world: RefCell<World>,
    began: Instant,
    runs: Cell<usize>,
}

impl Sim {
    /// Must be called on a runtime whose clock is paused.
    pub fn new(mut world: World) -> Self {
        world.select();
        world.settle();
        Self { world: world.into(), began: Instant::now(), runs: Cell::new(0) }
    }

    pub fn now(&self) -> Ms {
        self.began.elapsed().as_millis() as Ms
    }

    /// The world, brought up to the present.
    pub fn world(&self) -> RefMut<'_, World> {
        let mut world = self.world.borrow_mut();
        world.advance(self.now());
        world
    }

    pub fn chance(&self, percent: impl Fn(&Faults) -> u32) -> bool {
        let mut world = self.world();
        world.rng.u32(..100) < percent(&world.faults)
    }

    pub fn client(&self) -> Client<'_> {
        Client::new(self, self.runs.replace(self.runs.get() + 1))
    }

    pub async fn make_plan(&self, client: &Client<'_>, depth: Depth) -> Result<Plan, PlanError> {
        let policy = Policy { holder: format!("run-{}", client.run), ..self.world().policy.clone() };
        let specs = self.world().specs().into();
        let provider = client.provider();
        let clients = Clients::new(&*provider, client, client);
        let steering = self.world().steering.clone();
        let mut plan =
            kops_roll::make_steered_plan(clients, specs, policy, steering, depth, timestamp(self.now()))
                .await?;
        plan.ignore_blockers(&self.world().ignored);
        Ok(plan)
    }

    /// An operator on another machine sends a request.
    pub async fn ask(&self, ask: Ask) -> Result<(), RequestError> {
        self.world().tell(format!("the operator asks for {ask:?}"));
        let request = Request::new(ask, "operator".into(), timestamp(self.now()));
        send_request(&Operator(self), &request).await.map(drop)
    }

    /// One process, from its start to its end.
    pub async fn run(&self) -> Ran {
        self.run_as(&self.client()).await
    }

    /// Runs the command until a run ends by itself.
    pub async fn run_despite_crashes(&self) -> Ran {
        loop {
            let ran = self.run().await;
            if !matches!(ran.end, End::Killed) {
                return ran;
            }
        }
    }

    pub async fn run_as(&self, client: &Client<'_>) -> Ran {
        let process = async {
            match self.make_plan(client, Depth::Complete).await {
                Ok(plan) => {
                    write_logs::log(self.now(), client.run, serde_json::to_string(&plan).unwrap());
                    let provider = client.provider();
                    let clients = Clients::new(&*provider, client, client);
                    End::Finished(kops_roll::run_plan(clients, client, &plan, Instant::now()).await)
                }
                Err(error) => {
                    write_logs::log(self.now(), client.run, &error);
                    End::Unplanned(error)
                }
            }
        };
        let found = self.world().found();
        let mut killed = client.killed.subscribe();
        let end = tokio::select! {
            biased;
            _ = killed.wait_for(|killed| *killed) => End::Killed,
            end = process => end,
            () = pause(180 * MINUTE) => panic!("the run hangs"),
        };
        self.world().tell(format!("run {} ENDS {end:?}", client.run));
        if let End::Finished(summary) = &end {
            self.world().judge_unfinished(client.run, &found, summary);
        }
        self.world().judge_kept_are_known();
        Ran {
            end,
            events: client.events.take(),
            detailed_events: client.detailed_events.take(),
            got_ctrl_c: *client.stop.borrow(),
        }
    }

    /// Lets the cloud come to rest, and judges the finished roll.
    pub async fn judge_finished(&self) {
        pause(5 * MINUTE).await;
        self.world().judge_finished();
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.world.get_mut().story.join("\n"));
        }
    }
}

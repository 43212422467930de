//! The user's side of a run: events, hooks, the prompt and signals.

use jiff::Timestamp;
use kops_roll::{
    Answer, Frontend, Hook,
    event::{Event, Subject},
};

use super::Client;
use crate::{
    harness::pause,
    world::{SECOND, timestamp},
    write_logs,
};

impl Frontend for Client<'_> {
    fn wall_clock(&self) -> Timestamp {
        timestamp(self.sim.now())
    }

    fn emit(&self, event: Event) {
        self.world().tell(format!("run {} {event:?}", self.run));
        write_logs::log(self.sim.now(), self.run, serde_json::to_string(&event).unwrap());
        self.events.borrow_mut().push((self.sim.now(), event));
    }

    async fn stopped(&self) {
        self.stop.subscribe().wait_for(|stop| *stop).await.unwrap();
    }

    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String> {
        let time = self.world().faults.hook_time.unwrap_or(4 * SECOND);
        pause(time).await;
        let world = &mut *self.world();
        if hook == Hook::AfterReplace && world.faults.failing_after_replace > 0 {
            world.faults.failing_after_replace -= 1;
            world.strike("failing hook");
            world.failed_hook = Some(subject.instance.clone());
            return Err("exit status 1".into());
        }
        if hook == Hook::AfterReplace {
            let vm = world.find(subject.instance.as_str());
            world.vms[vm].hooks_passed += 1;
            world.failed_hook.take_if(|id| *id == subject.instance);
        }
        if hook == Hook::BeforeDrain && world.faults.failing_hook == Some(subject.instance.as_str()) {
            world.faults.told_no.insert(self.run, world.now);
            return Err("exit status 1".into());
        }
        Ok(())
    }

    async fn ask(&self) -> Answer {
        pause(20 * SECOND).await;
        self.world().faults.answers.pop_front().unwrap_or(Answer::Yes)
    }
}

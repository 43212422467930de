//! The user's side of a run: events, hooks, the prompt and signals.

use jiff::Timestamp;
use kops_model::GroupName;
use kops_roll::{
    Answer, Frontend, Hook,
    event::{Event, Subject},
    report::DetailedEvent,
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

    fn emit_detailed(&self, event: DetailedEvent) {
        match event.to_event() {
            Some(plain) => self.emit(plain),
            None => self.world().tell(format!("run {} {event:?}", self.run)),
        }
        self.world().judge_event(&event);
        self.detailed_events.borrow_mut().push((self.sim.now(), event));
    }

    async fn run_check(&self, name: &GroupName) -> Result<(), String> {
        pause(2 * SECOND).await;
        let world = &mut *self.world();
        let group = world.groups.iter().position(|group| group.name == name.as_str()).unwrap();
        let is_drained = |group| world.vms.iter().all(|vm| vm.group != group || !vm.due || vm.was_kept);
        if world.faults.check_fails_from.is_some_and(|from| world.now >= from)
            || world.fails_check_after_drains.is_some_and(is_drained)
        {
            world.strike("failing check");
            return Err("exit status 1".into());
        }
        world.checks.push((world.now, group));
        Ok(())
    }

    async fn stopped(&self) {
        self.stop.subscribe().wait_for(|stop| *stop).await.unwrap();
    }

    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String> {
        if hook == Hook::BeforeDrain {
            let vm = self.world().find(subject.instance.as_str());
            self.world().judge_beginning(self.run, vm);
        }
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

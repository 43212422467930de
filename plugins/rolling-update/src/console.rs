//! The roll's frontend: the terminal, the prompt, signals and hooks.

use std::{
    cell::RefCell,
    io::{self, BufRead, Read},
    time::Duration,
};

use jiff::Timestamp;
use kops_cli::{
    Stop,
    output::{self, Format},
    progress::{self, Progress},
    terminal,
};
use kops_model::GroupName;
use kops_roll::{
    Answer, Frontend, Hook, Plan,
    event::{Event, Subject},
    report::{DetailedEvent, Replacement},
};

use crate::{
    hook::{self, Occasion},
    reconcile,
};

const PROMPT: &str = "Continue? (Y)es, (N)o, (A)lwaysYes: [Y] ";

/// The user's own commands.
#[derive(Default, Clone)]
pub(crate) struct Hooks<'a> {
    pub(crate) before_drain: Option<&'a str>,
    pub(crate) after_replace: Option<&'a str>,
    pub(crate) check: Option<&'a str>,
    /// The limit on one run of any of them. Zero is no limit.
    pub(crate) timeout: Duration,
}

pub(crate) struct Console<'a> {
    output: Format,
    hooks: &'a Hooks<'a>,
    cluster: &'a str,
    stop: Stop,
    /// Whether more follows this roll. Its last event is then not that of the stream.
    is_one_of_several: bool,
    progress: RefCell<Progress>,
}

impl<'a> Console<'a> {
    pub(crate) fn new(output: Format, hooks: &'a Hooks<'a>, plan: &'a Plan, stop: Stop) -> Self {
        let (is_one_of_several, progress) = (plan.steering().stage.is_some(), Progress::new(plan).into());
        Self { output, hooks, cluster: &plan.cluster, stop, is_one_of_several, progress }
    }
}

impl Frontend for Console<'_> {
    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn emit(&self, event: Event) {
        output::stream(self.output, &event);
        self.progress.borrow_mut().show(&event);
    }

    fn emit_detailed(&self, event: DetailedEvent) {
        match &event {
            DetailedEvent::Finished(report) if self.is_one_of_several => {
                output::stream(self.output, &reconcile::Event::RollFinished(report));
            }
            _ => output::stream(self.output, &event),
        }
        self.progress.borrow_mut().show_detailed(&event);
    }

    async fn stopped(&self) {
        progress::stopping(&self.stop).await;
    }

    async fn run_hook(&self, hook: Hook, subject: &Subject) -> Result<(), String> {
        self.run_hook_for(hook, &Replacement::new(subject.clone(), None)).await
    }

    async fn run_hook_for(&self, hook: Hook, replacement: &Replacement) -> Result<(), String> {
        let command = match hook {
            Hook::BeforeDrain => self.hooks.before_drain,
            Hook::AfterReplace => self.hooks.after_replace,
        };
        let Some(command) = command else { return Ok(()) };
        let (cluster, group) = (self.cluster, &replacement.old.group);
        let occasion = Occasion { hook: hook.name(), cluster, group, replacement: Some(replacement) };
        hook::run(command, &occasion, self.hooks.timeout).await
    }

    async fn run_check(&self, group: &GroupName) -> Result<(), String> {
        let Some(command) = self.hooks.check else { return Ok(()) };
        let occasion = Occasion { hook: "check", cluster: self.cluster, group, replacement: None };
        hook::run(command, &occasion, self.hooks.timeout).await
    }

    async fn ask(&self) -> Answer {
        let _no_bars = terminal::hide_bars();
        loop {
            match self.output {
                Format::Table => _ = output::print(PROMPT),
                Format::Json | Format::Yaml => terminal::say(PROMPT),
            }
            let line = tokio::task::spawn_blocking(|| read_line(io::stdin().lock())).await;
            if let Some(answer) = answer(line.ok().flatten().as_deref()) {
                return answer;
            }
        }
    }
}

/// The next line. One that is too long for an answer counts as the end of input, since it may have no end.
fn read_line(input: impl BufRead) -> Option<String> {
    const LONGEST: usize = 1024;
    let mut line = String::new();
    match Read::take(input, LONGEST as u64).read_line(&mut line) {
        Ok(1..LONGEST) => Some(line),
        _ => None,
    }
}

/// Only a yes is a yes. The end of input is a no, and anything else is asked again.
fn answer(line: Option<&str>) -> Option<Answer> {
    match line.unwrap_or("no").trim().to_lowercase().as_str() {
        "" | "y" | "yes" => Some(Answer::Yes),
        "n" | "no" => Some(Answer::No),
        "a" | "always" | "alwaysyes" => Some(Answer::Always),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_yes_goes_on() {
        assert_eq!(answer(Some("")), Some(Answer::Yes));
        assert_eq!(answer(Some(" A\r")), Some(Answer::Always));
        assert_eq!(answer(Some("No")), Some(Answer::No));
        assert_eq!(answer(None), Some(Answer::No));
        assert_eq!(answer(Some("stop")), None);
        assert_eq!(answer(read_line(&b"\n"[..]).as_deref()), Some(Answer::Yes));
        assert_eq!(answer(read_line(&b""[..]).as_deref()), Some(Answer::No));
        assert_eq!(answer(read_line(io::BufReader::new(io::repeat(b' '))).as_deref()), Some(Answer::No));
    }
}

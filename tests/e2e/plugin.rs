//! Runs a plugin, and reads what it printed.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use kops_lab::{Lab, Object};
use serde_json::Value;
use tempfile::TempDir;

/// Flags that shorten a roll's fixed delays, since everything in the lab is fast.
pub const SHORT_DELAYS: [&str; 2] = ["--min-ready=300ms", "--post-drain-delay=100ms"];

/// No run in these tests should come near this, however busy the machine.
const DEADLINE: Duration = Duration::from_mins(5);

/// The folder with the plugins under test: `KOPS_PLUGIN_DIR`, or else the freshly built ones.
pub fn folder() -> PathBuf {
    match env::var_os("KOPS_PLUGIN_DIR") {
        Some(folder) => std::path::absolute(folder).unwrap(),
        None => Path::new(env!("CARGO_BIN_EXE_kubectl-kops_validate")).parent().unwrap().to_owned(),
    }
}

/// `kubectl` with these arguments, split at spaces, in the lab's environment.
pub fn kubectl(lab: &Lab, args: &str) -> Command {
    let mut command = lab.kubectl(folder());
    command.args(args.split_whitespace());
    command
}

/// `kubectl kops-rolling-update --yes` with [`SHORT_DELAYS`] and these further arguments.
pub fn roll(lab: &Lab, args: &str) -> Command {
    kubectl(lab, &format!("kops-rolling-update --yes {} {args}", SHORT_DELAYS.join(" ")))
}

/// The field `key` of each entry in a list that a plugin printed.
pub fn column<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.each().map(|entry| entry[key].text()).collect()
}

/// Ways to run a command that dies with the test.
pub trait Launch {
    /// Starts it. kubectl replaces itself with the plugin, so the process id is the plugin's.
    fn start(self) -> Running;

    /// Runs it to its end.
    fn run(self) -> Ended
    where
        Self: Sized,
    {
        self.start().wait()
    }
}

impl Launch for Command {
    fn start(mut self) -> Running {
        let logs = TempDir::new().unwrap();
        let log = |name| File::create(logs.path().join(name)).unwrap();
        self.stdout(log("stdout")).stderr(log("stderr"));
        Running { child: kops_lab::spawn(self).unwrap(), logs }
    }
}

/// A plugin that is running.
pub struct Running {
    pub child: Child,
    logs: TempDir,
}

impl Running {
    /// What it has written so far to `stdout` or `stderr`.
    pub fn so_far(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.path().join(stream)).unwrap()).into_owned()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(mut self) -> Ended {
        let began = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                return Ended {
                    code: status.code(),
                    stdout: self.so_far("stdout"),
                    stderr: self.so_far("stderr"),
                };
            }
            assert!(began.elapsed() < DEADLINE, "the plugin did not end:\n{}", self.so_far("stderr"));
            sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A plugin that has ended.
#[derive(Debug)]
pub struct Ended {
    /// `None` if a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that stdout contains `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text),
            "stdout lacks {text:?}:\n{}\nstderr:\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// Asserts that stderr contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "stderr lacks {text:?}:\n{}", self.stderr);
        self
    }

    /// Stdout, which must be one JSON document and nothing else.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in:\n{}\n{}", self.stdout, self.stderr))
    }

    /// Stdout, which must be JSON Lines and nothing else.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

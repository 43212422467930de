//! A roll among signals, hooks that misbehave, and readers that are slow or gone.

use std::{
    fs,
    io::{self, PipeReader, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use kops_lab::{Lab, Store};
use serde_json::Value;

use super::pty::Terminal;
use crate::{
    plugin::{Launch, folder, roll},
    roll::support::{LEASE, assert_replaced, lock_holder, terminated},
};

/// Longer than the time within which two signals count as one.
const SEPARATELY: Duration = Duration::from_secs(1);
/// For a hook: goes on until the test lets it go, or its lab is gone.
const WAIT: &str = r#"while [ -d "$HOME" ] && [ ! -e "$HOME/go" ]; do sleep 0.1; done"#;

/// A plugin whose streams the test holds itself.
struct Process(Child);

impl Process {
    fn start(mut command: Command, stdout: impl Into<Stdio>, stderr: impl Into<Stdio>) -> Self {
        command.stdout(stdout).stderr(stderr);
        Self(kops_lab::spawn(command).unwrap())
    }

    #[track_caller]
    fn exits(&mut self, code: i32) {
        let began = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(began.elapsed() < Duration::from_mins(5), "the plugin did not end");
            sleep(Duration::from_millis(20));
        }
        assert_eq!(self.0.wait().unwrap().code(), Some(code));
    }

    /// The most memory that it has had, in MiB.
    fn peak_memory(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        kib.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[allow(unsafe_code)]
fn signal(child: &Child, signal: i32) {
    // SAFETY: it takes two numbers, and the child has not been reaped.
    assert_eq!(unsafe { libc::kill(child.id().try_into().unwrap(), signal) }, 0);
}

/// A pipe that takes no further byte until the test reads it. It is full of empty lines.
fn full_pipe() -> (PipeReader, io::PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    #[allow(unsafe_code)]
    // SAFETY: it takes numbers only, and the pipe is open.
    let size = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETPIPE_SZ, 4096) };
    writer.write_all(&vec![b'\n'; size.try_into().unwrap()]).unwrap();
    (reader, writer)
}

fn lab() -> Lab {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.outdate("nodes");
    lab
}

fn file(lab: &Lab, name: &str) -> PathBuf {
    lab.home().join(name)
}

/// A roll without surge whose `--before-drain` hook is `script`.
fn roll_with_hook(lab: &Lab, args: &str, script: &str) -> Command {
    for name in ["ready", "go", "flooded"] {
        _ = fs::remove_file(file(lab, name));
    }
    lab.recorder().allow_unavailable(1);
    let mut command = roll(lab, &format!("--max-surge 0 --max-unavailable 1 {args}"));
    command.arg("--before-drain").arg(script).env("HOME", lab.home());
    // The tests themselves may run under nohup.
    #[allow(unsafe_code)]
    // SAFETY: between fork and exec the closure makes one system call and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        });
    }
    command
}

/// Waits until the hook has written its process id to `ready`, and returns that.
fn wait_for_hook(lab: &Lab) -> String {
    let read = || fs::read_to_string(file(lab, "ready")).unwrap_or_default();
    lab.wait_until("the hook is ready", Lab::TIMEOUT * 2, || read().ends_with('\n'));
    assert!(!lab.recorder().leftovers().is_empty() && lock_holder(lab).is_some());
    read().trim().into()
}

fn wait_for_a_renewal(lab: &Lab) {
    let renewed = || lab.get(LEASE)["spec"]["renewTime"].take();
    let before = renewed();
    lab.wait_until("the lock is renewed", Lab::TIMEOUT, || renewed() != before);
}

fn wait_until_rolled(lab: &Lab) {
    lab.wait_until("the roll is done", Lab::TIMEOUT * 3, || {
        terminated(lab).len() == 2 && lock_holder(lab).is_none()
    });
}

#[track_caller]
fn assert_cleaned_up(lab: &Lab) {
    assert_eq!((lab.recorder().leftovers(), lock_holder(lab), terminated(lab)), (vec![], None, vec![]));
}

fn wait_until_dead(lab: &Lab, pid: &str) {
    lab.wait_until("the hook is dead", Lab::TIMEOUT, || {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
    });
}

#[test]
fn one_request_to_stop_cleans_up_however_many_signals_carry_it() {
    let lab = &lab();
    let slow_to_stop = format!("trap 'sleep 1.5; echo tidied; exit' TERM; echo $$ >~/ready; {WAIT}");
    for (first, pause, second) in [
        (libc::SIGTERM, Duration::from_millis(20), libc::SIGTERM),
        (libc::SIGHUP, SEPARATELY, libc::SIGHUP),
        (libc::SIGHUP, SEPARATELY, libc::SIGTERM),
    ] {
        let running = roll_with_hook(lab, "-o json", &slow_to_stop).start();
        wait_for_hook(lab);
        signal(&running.child, first);
        sleep(pause);
        signal(&running.child, second);
        let ended = running.wait().exits(3).says("before-drain: tidied");
        assert!(!ended.stderr.contains("Stopped at once"), "{}", ended.stderr);
        assert_eq!(ended.events().last().unwrap()["outcome"], "stopped");
        assert_cleaned_up(lab);
    }
}

#[test]
fn a_hook_that_ignores_sigterm_is_killed_at_a_stop_and_at_its_time_limit() {
    let lab = &lab();
    let ignores_sigterm = format!("trap '' TERM; ({WAIT}) & echo $! >~/ready; wait");
    let running = roll_with_hook(lab, "", &ignores_sigterm).start();
    let hook = wait_for_hook(lab);
    signal(&running.child, libc::SIGTERM);
    running.wait().exits(3);
    wait_until_dead(lab, &hook);
    roll_with_hook(lab, "--hook-timeout 2s", &ignores_sigterm).run().exits(1).says("still running after 2s");
    wait_until_dead(lab, fs::read_to_string(file(lab, "ready")).unwrap().trim());
    assert_cleaned_up(lab);
}

#[test]
fn a_roll_under_nohup_finishes_despite_a_hang_up_and_a_daemon_that_holds_the_hook_s_pipes() {
    let lab = &lab();
    let old = lab.instances("nodes");
    let daemon = r#"(while [ -d "$HOME" ]; do echo daemon; sleep 0.1; done) &"#;
    let plain = roll_with_hook(lab, "", &format!("{daemon} echo $$ >~/ready; {WAIT}"));
    let mut nohup = Command::new("nohup");
    nohup.arg(plain.get_program()).args(plain.get_args()).env_clear();
    nohup.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let running = nohup.start();
    wait_for_hook(lab);
    signal(&running.child, libc::SIGHUP);
    fs::write(file(lab, "go"), "").unwrap();
    running.wait().exits(0).says("before-drain: daemon");
    assert_replaced(lab, &["nodes"], &old);
}

#[test]
fn output_that_nobody_reads_holds_up_neither_the_lock_nor_a_stop() {
    let lab = &lab();
    let flood = format!(
        "echo $$ >~/ready; {WAIT}; rm ~/go; head -c 1000000000 /dev/zero; \
         yes $(printf %0999d 0) | head -c 100000000 >&2; touch ~/flooded; {WAIT}"
    );
    let ((_stdout, out), (_stderr, err)) = (full_pipe(), full_pipe());
    let trace = file(lab, "trace");
    assert!(Command::new("mkfifo").arg(&trace).status().unwrap().success());
    let mut options = fs::File::options();
    let mut unread_trace =
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&trace).unwrap();
    let mut command = roll_with_hook(lab, "-o json -v 2", &flood);
    command.env("OTEL_EXPORTER_OTLP_TRACES_FILE", trace);
    let mut process = Process::start(command, out, err);
    wait_for_hook(lab);
    while unread_trace.write(&[0]).is_ok() {}
    let before = process.peak_memory();
    fs::write(file(lab, "go"), "").unwrap();
    wait_for_a_renewal(lab);
    lab.wait_until("the hook has written it all", Lab::TIMEOUT * 4, || file(lab, "flooded").exists());
    assert!(process.peak_memory() < before + 40, "{} MiB after {before}", process.peak_memory());
    signal(&process.0, libc::SIGTERM);
    process.exits(3);
    assert_cleaned_up(lab);
}

#[test]
fn a_second_signal_ends_a_hanging_clean_up_though_nobody_reads_the_output() {
    let lab = &lab();
    let ignores_sigterm = format!("trap '' TERM; echo $$ >~/ready; {WAIT}");
    let (_reader, pipe) = full_pipe();
    let mut process =
        Process::start(roll_with_hook(lab, "", &ignores_sigterm), pipe.try_clone().unwrap(), pipe);
    let hook = wait_for_hook(lab);
    lab.front().set_api(kops_lab::ApiState::Hang);
    signal(&process.0, libc::SIGINT);
    sleep(SEPARATELY);
    signal(&process.0, libc::SIGINT);
    process.exits(3);
    wait_until_dead(lab, &hook);
    assert!(lock_holder(lab).is_some());
}

#[test]
fn a_late_reader_gets_the_last_lines_and_a_count_of_those_dropped() {
    const LINES: usize = 10_000;
    let lab = &lab();
    let old = lab.instances("nodes");
    let hook = format!("yes $(printf %0999d 0) | head -n {}", LINES / 2);
    let ((stdout, out), (stderr, err)) = (full_pipe(), full_pipe());
    let mut process = Process::start(roll_with_hook(lab, "-o json", &hook), out, err);
    wait_until_rolled(lab);
    let stderr = std::thread::spawn(|| io::read_to_string(stderr).unwrap());
    let (stdout, stderr) = (io::read_to_string(stdout).unwrap(), stderr.join().unwrap());
    process.exits(0);
    assert_replaced(lab, &["nodes"], &old);

    let events: Vec<Value> = stdout.trim().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!([&events[0]["event"], &events[events.len() - 1]["event"]], ["planned", "finished"]);
    let counts =
        stderr.lines().filter_map(|line| line.strip_prefix("Warning: ")?.split_once(" line(s) were dropped"));
    let dropped: usize = counts.map(|(count, _)| count.parse::<usize>().unwrap()).sum();
    assert!(dropped > 0);
    assert_eq!(dropped + stderr.matches("before-drain: 000").count(), LINES);
    assert_eq!(stderr.matches("running the before-drain hook").count(), 2);
    assert!(stderr.contains("Rolling update completed: 2 instance(s)"));
}

#[test]
fn a_roll_finishes_with_its_stdout_closed_and_its_stderr_full() {
    let lab = &lab();
    let old = lab.instances("nodes");
    let (closed, (_reader, full)) = (io::pipe().unwrap().1, full_pipe());
    Process::start(roll_with_hook(lab, "-o json", "echo hello"), closed, full).exits(0);
    assert_replaced(lab, &["nodes"], &old);
}

#[test]
fn closing_the_terminal_stops_the_roll_and_cleans_up() {
    let lab = &lab();
    let hook = format!("echo $$ >~/ready; {WAIT}");
    let (terminal, child) = Terminal::run(roll_with_hook(lab, "", &hook));
    let mut process = Process(child);
    wait_for_hook(lab);
    terminal.close();
    process.exits(3);
    assert_cleaned_up(lab);
}

#[test]
fn a_hook_cannot_read_from_the_terminal() {
    let lab = &lab();
    let (terminal, child) = Terminal::run(roll_with_hook(lab, "--hook-timeout 20s", "read answer </dev/tty"));
    Process(child).exits(1);
    assert!(terminal.screen().contains("/dev/tty"));
}

#[test]
fn a_roll_goes_on_while_its_terminal_is_paused() {
    let lab = &lab();
    let old = lab.instances("nodes");
    let hook = format!("echo $$ >~/ready; {WAIT}");
    let (terminal, child) = Terminal::run(roll_with_hook(lab, "-o json -v 2", &hook));
    let mut process = Process(child);
    wait_for_hook(lab);
    lab.wait_until("there are bars", Lab::TIMEOUT, || terminal.so_far().contains("0/2 instances in"));
    terminal.press(Terminal::CTRL_S);
    fs::write(file(lab, "go"), "").unwrap();
    wait_until_rolled(lab);
    assert!(!terminal.so_far().contains(r#""event":"finished""#));
    terminal.press(Terminal::CTRL_Q);
    process.exits(0);
    assert_replaced(lab, &["nodes"], &old);

    let screen = terminal.screen();
    let order = [r#""event":"planned""#, "Rolling ", r#""event":"group-finished""#, "nodes: done"];
    let order = order.into_iter().chain([r#""event":"finished""#, "Rolling update completed"]);
    let places: Vec<_> = order.map(|text| screen.find(text).expect(text)).collect();
    assert!(places.is_sorted(), "{screen}");
    assert!(!screen.contains("/2 instances in"), "a bar was left behind:\n{screen}");
}

/// An etcd manifest whose rewrite is far larger than a pipe holds.
struct LargeManifest(tempfile::NamedTempFile);

impl LargeManifest {
    fn comments() -> String {
        "# a comment\n".repeat(30_000)
    }

    fn new() -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        let manifest = Store::etcd_manifest("s3://bucket/cluster", "main", "cp");
        fs::write(&file, manifest + &Self::comments()).unwrap();
        Self(file)
    }

    fn rewrite(&self) -> Command {
        let mut command = Command::new(folder().join("kubectl-kops_etcd_manager"));
        command.env_clear().args(["migrate", "-f"]).arg(self.0.path());
        command
    }

    fn start_and_read_a_byte(&self) -> (Process, PipeReader) {
        let (mut reader, writer) = io::pipe().unwrap();
        let process = Process::start(self.rewrite(), writer, Stdio::null());
        reader.read_exact(&mut [0]).unwrap();
        (process, reader)
    }
}

#[test]
fn a_slow_reader_gets_the_whole_result() {
    let manifest = LargeManifest::new();
    let whole = manifest.rewrite().run().exits(0).stdout;
    assert!(whole.ends_with(&LargeManifest::comments()));

    let (mut process, reader) = manifest.start_and_read_a_byte();
    // This is longer than a roll waits for a reader that takes nothing.
    sleep(Duration::from_secs(23));
    assert!(io::read_to_string(reader).unwrap() == whole[1..]);
    process.exits(0);
}

#[test]
fn a_result_that_a_signal_cuts_short_exits_3() {
    let manifest = LargeManifest::new();
    let (mut process, _reader) = manifest.start_and_read_a_byte();
    signal(&process.0, libc::SIGTERM);
    process.exits(3);
}

#[test]
fn a_result_that_does_not_fit_on_the_disk_exits_2() {
    let manifest = LargeManifest::new();
    let full_disk = fs::File::options().write(true).open("/dev/full").unwrap();
    Process::start(manifest.rewrite(), full_disk, Stdio::null()).exits(2);
}

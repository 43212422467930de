//! What one run of a program costs.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
    sync::OnceLock,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use kops_lab::Lab;

/// The first argument that makes this program the launcher of another.
pub const LAUNCH: &str = "--launch";
/// Longer than kOps needs for the reference roll.
pub const DEADLINE: Duration = Duration::from_mins(30);
pub const MIB: f64 = 1024.0 * 1024.0;

/// Where the plugins are, if we do not measure those that Cargo has just built.
static PLUGIN_FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// The cost of a run. What does not apply to it is `None`.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Seconds.
    pub wall: f64,
    /// Seconds, user and system.
    pub cpu: Option<f64>,
    /// Peak resident bytes.
    pub memory: Option<f64>,
    /// Calls to AWS, besides the store.
    pub aws_calls: Option<f64>,
    pub store_calls: Option<f64>,
    /// Bytes in the bodies of the API server's answers.
    pub api_bytes: Option<f64>,
}

impl Cost {
    /// The median of each figure.
    pub fn median(runs: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> Option<f64>| {
            let mut values: Vec<_> = runs.iter().filter_map(figure).collect();
            values.sort_by(f64::total_cmp);
            values.get(values.len() / 2).copied()
        };
        Self {
            wall: median(|run| Some(run.wall)).unwrap_or(f64::NAN),
            cpu: median(|run| run.cpu),
            memory: median(|run| run.memory),
            aws_calls: median(|run| run.aws_calls),
            store_calls: median(|run| run.store_calls),
            api_bytes: median(|run| run.api_bytes),
        }
    }
}

/// A program to measure. Ours and kOps' take the same command lines.
#[derive(Clone, Copy)]
pub enum Tool<'a> {
    Ours,
    Peer(&'a Path),
}

impl Tool<'_> {
    /// Runs a kOps command line, such as `validate cluster`. Fails unless it exits with 0.
    pub fn measure(self, lab: &Lab, line: &str) -> Result<Cost> {
        let (figures, log) = (lab.home().join("figures"), lab.home().join("log"));
        let mut launcher = Command::new(env::current_exe()?);
        launcher.arg(LAUNCH).arg(&figures).env_clear().envs(lab.env()).env("PATH", "/usr/bin:/bin");
        let mut args = line.split(' ');
        match self {
            Self::Ours => launcher.arg(plugin_path(args.next().unwrap_or_default())),
            // kOps finds a store that is not on AWS only through these.
            Self::Peer(path) => launcher.arg(path).envs([
                ("S3_ENDPOINT", lab.aws().url().as_str()),
                ("S3_ACCESS_KEY_ID", "AKIALAB"),
                ("S3_SECRET_ACCESS_KEY", "lab"),
            ]),
        };
        let output = File::create(&log)?;
        launcher.args(args).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);

        let (calls, requests) = (lab.aws().with(|world| world.calls.len()), lab.front().requests().len());
        let ended = finish(launcher);
        ended.with_context(|| format!("`{line}` failed; its output ends:\n{}", tail(&log)))?;
        let [wall, cpu, memory]: [f64; 3] = serde_json::from_slice(&fs::read(figures)?)?;
        let (store, aws): (Vec<_>, Vec<_>) = lab
            .aws()
            .with(|world| world.calls[calls..].iter().map(|call| call.service == "s3").partition(|s3| *s3));
        let api_bytes: usize = lab.front().requests()[requests..].iter().map(|request| request.bytes).sum();
        Ok(Cost {
            wall,
            cpu: Some(cpu),
            memory: Some(memory),
            aws_calls: Some(aws.len() as f64),
            store_calls: Some(store.len() as f64),
            api_bytes: Some(api_bytes as f64),
        })
    }
}

/// Measures the plugins in `folder` from now on. Fails at once if it lacks one.
pub fn use_plugins_in(folder: &Path) -> Result<()> {
    _ = PLUGIN_FOLDER.set(std::path::absolute(folder)?);
    for path in ["validate", "rolling-update", "toolbox"].map(plugin_path) {
        ensure!(path.is_file(), "--plugins: there is no {}", path.display());
    }
    Ok(())
}

/// The binary for a kOps command, such as `rolling-update`.
pub fn plugin_path(command: &str) -> PathBuf {
    let name = format!("kubectl-kops_{}", command.replace('-', "_"));
    match PLUGIN_FOLDER.get() {
        Some(folder) => folder.join(name),
        None => Path::new(env!("CARGO_BIN_EXE_kubectl-kops_validate")).with_file_name(name),
    }
}

/// Fails now, and not after minutes of setting up, if there is no such file.
pub fn find_peer(path: &Path) -> Result<PathBuf> {
    fs::metadata(path)
        .and_then(|_| std::path::absolute(path))
        .with_context(|| format!("--peer {}", path.display()))
}

fn finish(command: Command) -> Result<()> {
    let (mut child, began) = (kops_lab::spawn(command)?, Instant::now());
    while began.elapsed() < DEADLINE {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "{status}");
            return Ok(());
        }
        sleep(Duration::from_millis(20));
    }
    child.kill()?;
    child.wait()?;
    bail!("it did not end within {DEADLINE:?}")
}

fn tail(log: &Path) -> String {
    let text = fs::read_to_string(log).unwrap_or_default();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(20)..].join("\n")
}

/// Runs `FILE PROGRAM [ARGUMENT]...`, and writes the program's wall time, CPU and peak memory to the file.
///
/// A child's peak memory starts at the size of its parent. The benchmark holds whole labs, so this
/// fresh process of a few MiB is the parent instead.
pub fn launch(mut args: impl Iterator<Item = OsString>) -> Result<ExitCode> {
    let (figures, program) = args.next().zip(args.next()).context("no program to launch")?;
    let mut command = Command::new(&program);
    command.args(args);
    let began = Instant::now();
    let mut child =
        kops_lab::spawn(command).with_context(|| format!("could not start {}", program.display()))?;
    let status = child.wait()?;
    let (wall, usage) = (began.elapsed().as_secs_f64(), usage_of_children()?);
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let memory = usage.ru_maxrss as f64 * if cfg!(target_os = "macos") { 1.0 } else { 1024.0 };
    fs::write(
        figures,
        serde_json::to_vec(&[wall, seconds(usage.ru_utime) + seconds(usage.ru_stime), memory])?,
    )?;
    Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

#[allow(unsafe_code)]
fn usage_of_children() -> io::Result<libc::rusage> {
    // SAFETY: the struct holds only integers, and the call writes nowhere else.
    unsafe {
        let mut usage = std::mem::zeroed();
        match libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage) {
            0 => Ok(usage),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

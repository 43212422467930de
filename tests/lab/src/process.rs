//! Servers, ports and scratch folders that do not outlive the process that asked for them.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Condvar, LazyLock, Mutex, mpsc};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::Locked;

/// A child that is killed when dropped and, on Linux, when this process dies.
pub(crate) struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    /// Starts `command` with its output in the file `log`.
    pub fn start(mut command: Command, log: PathBuf) -> Result<Self> {
        let file = File::create(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let program = PathBuf::from(command.get_program());
        let child = spawn(command).with_context(|| format!("could not start {}", program.display()))?;
        Ok(Self { child, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Fails, quoting the end of the log, if the server has exited.
    pub fn ensure_running(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log = fs::read_to_string(&self.log)?;
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(15)..].join("\n");
        bail!("a server ended with {status}; {} ends:\n{tail}", self.log.display())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Spawns a child that Linux kills when this process dies, even by SIGKILL.
///
/// The child leads its own process group, so Ctrl-C at the terminal does not reach it.
pub fn spawn(mut command: Command) -> io::Result<Child> {
    type SpawnRequest = (Command, mpsc::Sender<io::Result<Child>>);
    // The death signal follows the *thread* that forked, so one that never ends does all the forking.
    static SPAWNER: LazyLock<mpsc::Sender<SpawnRequest>> = LazyLock::new(|| {
        let (requests, queue) = mpsc::channel::<SpawnRequest>();
        thread::spawn(move || {
            for (mut command, reply) in queue {
                let _ = reply.send(command.spawn());
            }
        });
        requests
    });
    die_with_parent(&mut command);
    let (reply, answer) = mpsc::channel();
    SPAWNER.send((command, reply)).map_err(io::Error::other)?;
    answer.recv().map_err(io::Error::other)?
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn die_with_parent(command: &mut Command) {
    use std::os::unix::process::{CommandExt, parent_id};
    let parent = std::process::id();
    command.process_group(0);
    // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) != 0 {
                return Err(io::Error::last_os_error());
            }
            // The parent may have died before the signal was armed.
            if parent_id() == parent { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ESRCH)) }
        });
    }
}

#[cfg(not(target_os = "linux"))]
fn die_with_parent(_: &mut Command) {}

/// A loopback port that was free a moment ago, below those the kernel gives to outgoing connections.
pub(crate) fn free_port() -> Result<u16> {
    (0..200)
        .map(|_| fastrand::u16(15_000..32_000))
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .context("found no free loopback port")
}

/// Whether a server failed because another took its port first.
pub(crate) fn is_port_clash(error: &anyhow::Error) -> bool {
    format!("{error:#}").to_lowercase().contains("address already in use")
}

/// A temporary folder, in memory where there is room.
pub(crate) struct Scratch {
    dir: TempDir,
    _in_use: File,
}

impl Scratch {
    const PREFIX: &str = "kops-lab-scratch-";
    const LOCK: &str = "in-use";

    pub fn new() -> Result<Self> {
        static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
            // Containers get 64 MiB there, which one etcd log fills.
            let roomy = free_kib("/dev/shm").is_some_and(|free| free > 3 << 20);
            let root = if roomy { "/dev/shm".into() } else { env::temp_dir() };
            Scratch::sweep(&root);
            root
        });
        let dir = tempfile::Builder::new().prefix(Self::PREFIX).tempdir_in(&*ROOT)?;
        // Locked before it gets its name, so that no sweep sees it free.
        let in_use = tempfile::NamedTempFile::new_in(&dir)?;
        in_use.as_file().lock()?;
        Ok(Self { _in_use: in_use.persist(dir.path().join(Self::LOCK))?, dir })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Removes the folders of labs that were killed before they could.
    fn sweep(root: &Path) {
        for entry in fs::read_dir(root).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(Self::PREFIX)
                && File::open(entry.path().join(Self::LOCK)).is_ok_and(|file| file.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

fn free_kib(path: &str) -> Option<u64> {
    let table = String::from_utf8(Command::new("df").args(["-Pk", path]).output().ok()?.stdout).ok()?;
    table.lines().nth(1)?.split_whitespace().nth(3)?.parse().ok()
}

/// A permit to run a lab. It limits how many run at once, since a small machine can carry only a few.
pub(crate) struct Slot {
    is_quorum: bool,
}

struct Taken {
    labs: usize,
    quorums: usize,
}

/// Each has three API servers, whose health checks have only 2 s however busy the machine is.
const MAX_QUORUMS: usize = 3;

static SLOTS_TAKEN: Mutex<Taken> = Mutex::new(Taken { labs: 0, quorums: 0 });
static SLOT_FREED: Condvar = Condvar::new();

impl Slot {
    pub fn take(is_quorum: bool) -> Result<Self> {
        let limit = match env::var("KOPS_LAB_SLOTS") {
            Ok(text) => text.parse::<std::num::NonZeroUsize>().context("bad KOPS_LAB_SLOTS")?.get(),
            Err(_) => 3,
        };
        let is_full = |taken: &mut Taken| taken.labs >= limit || is_quorum && taken.quorums >= MAX_QUORUMS;
        let (mut taken, wait) = SLOT_FREED
            .wait_timeout_while(SLOTS_TAKEN.locked(), Duration::from_secs(3600), is_full)
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        ensure!(!wait.timed_out(), "none of the {limit} lab slots came free; see KOPS_LAB_SLOTS");
        taken.labs += 1;
        taken.quorums += usize::from(is_quorum);
        Ok(Self { is_quorum })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut taken = SLOTS_TAKEN.locked();
        taken.labs -= 1;
        taken.quorums -= usize::from(self.is_quorum);
        SLOT_FREED.notify_all();
    }
}

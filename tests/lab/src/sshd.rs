//! A real OpenSSH server on loopback that stands in for every node, or a bastion.
//!
//! Its forced command gives a script stand-in tools over a fixture folder, and none of the host's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::process::{Scratch, Server, free_port, is_port_clash};
use crate::{Lab, or_panic, tools};

/// A running server. Dropping it stops it and removes its files.
pub struct Sshd {
    _server: Server,
    port: u16,
    user: String,
    scratch: Scratch,
}

impl Sshd {
    /// Starts a server whose fixture is empty. Panics if it cannot.
    pub fn start() -> Self {
        or_panic(Self::try_start(None).context("could not start sshd"))
    }

    /// Starts a second server, with sshd's usual limit on logins at once. It takes the same key, and
    /// opens tunnels to this one alone.
    pub fn bastion(&self) -> Self {
        or_panic(Self::try_start(Some(self)).context("could not start the bastion"))
    }

    fn try_start(behind: Option<&Self>) -> Result<Self> {
        let (prefix, scratch) = (tools::openssh()?, Scratch::new()?);
        let dir = scratch.path().to_owned();
        for key in ["host", "key"] {
            let mut keygen = Command::new(prefix.join("bin/ssh-keygen"));
            ensure!(
                keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(dir.join(key)).status()?.success()
            );
        }
        fs::create_dir(dir.join("root"))?;
        fs::write(dir.join("node.sh"), include_str!("sshd-node.sh"))?;
        let user = String::from_utf8(Command::new("id").arg("-un").output()?.stdout)?.trim().to_owned();
        let (home, key) = (dir.display(), behind.map_or(dir.join("key"), Self::key));
        let role = match behind {
            Some(nodes) => format!("PermitOpen 127.0.0.1:{}\nLogLevel DEBUG1", nodes.port),
            None => "DisableForwarding yes\nMaxStartups 200".into(),
        };
        let mut attempts = 0;
        loop {
            let port = free_port()?;
            let config = format!(
                "ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nAuthorizedKeysFile {}.pub\nPidFile none\n\
                 StrictModes no\nAuthenticationMethods publickey\nPermitUserRC no\nSetEnv HOME={home}\n\
                 ForceCommand exec /bin/sh {home}/node.sh {home}/root\n{role}\n",
                key.display()
            );
            fs::write(dir.join("config"), config)?;
            attempts += 1;
            match listen(&prefix, &dir, port) {
                Err(error) if is_port_clash(&error) && attempts < 5 => {}
                server => return Ok(Self { _server: server?, port, user, scratch }),
            }
        }
    }

    /// The private key that it accepts.
    pub fn key(&self) -> PathBuf {
        self.scratch.path().join("key")
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// What it has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap_or_default()
    }

    /// Where a node's path is in the fixture. The folders above it are created.
    ///
    /// A tool prints `/tools/NAME`, and fails with `/tools/NAME.error` if that exists. With neither, the
    /// node lacks it. Each login first sleeps for the seconds in `/delay`, and `journalctl` for those in
    /// `/journal-delay`. Each call is added to `/calls`.
    pub fn path(&self, path: &str) -> PathBuf {
        let path = self.scratch.path().join("root").join(path.trim_start_matches('/'));
        or_panic(path.parent().map_or(Ok(()), fs::create_dir_all).context("could not make a folder"));
        path
    }

    /// Writes a file of the fixture; see [`Sshd::path`].
    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        or_panic(fs::write(self.path(path), content).context("could not write the fixture"));
    }

    /// Writes a client's config that sends every host to 127.0.0.1: those in `ports` to their port, and
    /// all others to this server. It offers no key.
    pub fn client_config(&self, ports: &[(&str, u16)]) -> PathBuf {
        let (dir, Self { port, user, .. }) = (self.scratch.path(), self);
        let special: String =
            ports.iter().map(|(host, port)| format!("Host {host}\nPort {port}\n")).collect();
        let config = format!(
            "{special}Host *\nHostName 127.0.0.1\nPort {port}\nUser {user}\nIdentityAgent none\nIdentityFile none\n\
             ConnectTimeout 90\nStrictHostKeyChecking accept-new\nUserKnownHostsFile {}/known_hosts\n\
             KexAlgorithms curve25519-sha256\n",
            dir.display()
        );
        or_panic(fs::write(dir.join("client"), config).context("could not write the client's config"));
        dir.join("client")
    }
}

fn listen(prefix: &Path, dir: &Path, port: u16) -> Result<Server> {
    let is_system = prefix == Path::new("/usr");
    let mut sshd = Command::new(prefix.join(if is_system { "sbin/sshd" } else { "bin/sshd" }));
    sshd.env_clear().args(["-D", "-e", "-f"]).arg(dir.join("config"));
    if fs::metadata(dir)?.uid() == 0 {
        // As root, sshd confines its network side to an empty folder and an account that are built in.
        fs::create_dir_all(if is_system { "/run/sshd" } else { "/var/empty" })?;
        if !is_system {
            fs::write(
                dir.join("passwd"),
                "root:*:0:0::/:/bin/sh\nsshd:*:65534:65534::/var/empty:/bin/false\n",
            )?;
            fs::write(dir.join("group"), "root:*:0:\nsshd:*:65534:\n")?;
            sshd.env("LD_PRELOAD", prefix.join("lib/libnss_wrapper.so"));
            sshd.env("NSS_WRAPPER_PASSWD", dir.join("passwd")).env("NSS_WRAPPER_GROUP", dir.join("group"));
        }
    }
    let (mut server, began) = (Server::start(sshd, dir.join("log"))?, Instant::now());
    while !fs::read_to_string(dir.join("log"))?
        .contains(&format!("Server listening on 127.0.0.1 port {port}"))
    {
        server.ensure_running()?;
        ensure!(began.elapsed() < Lab::TIMEOUT, "sshd did not listen");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(server)
}

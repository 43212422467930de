//! The config that `ssh` is run with, and the flags that go into it.
//!
//! All settings go into one generated config, which ssh also uses to reach the jump host. The first
//! value of a setting wins, so the order is: what we require, the user's config, and our defaults.

use std::{
    env, fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use kops_cli::{Error, Exit};
use tempfile::TempDir;

use super::targets::Target;
use crate::flags::Flags;

const REQUIRED: &str = "Host *\nBatchMode yes\nForwardAgent no\nForwardX11 no\nClearAllForwardings yes\n\
    RequestTTY no\nRemoteCommand none\nPermitLocalCommand no\n";
const INCLUDE_USER_CONFIG: &str = "Include ~/.ssh/config\nInclude /etc/ssh/ssh_config\n";
const DEFAULTS: &str = "Host *\nConnectTimeout 10\nServerAliveInterval 15\nLogLevel ERROR\n";

/// A host to log in to. Its parts are plain words, which mean nothing to ssh or a shell.
#[derive(Debug, PartialEq)]
pub(super) struct Endpoint {
    pub(super) host: String,
    image_user: Option<String>,
    /// From `--bastion`, as is the port.
    user: Option<String>,
    port: Option<u16>,
}

impl Endpoint {
    pub(super) fn new(host: String, image_user: Option<String>) -> Option<Self> {
        let image_user = image_user.filter(|user| is_safe_word(user, "@"));
        if !is_safe_word(&host, "") && host.parse::<IpAddr>().is_err() {
            return None;
        }
        Some(Self { host, image_user, user: None, port: None })
    }

    /// Reads `[USER@]HOST[:PORT]`. Before a port, an IPv6 address needs brackets.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (user, rest) = text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        let (host, port) = match rest.rsplit_once(':') {
            Some((host, port)) if !rest.ends_with(']') && rest.parse::<IpAddr>().is_err() => {
                (host, Some(port.parse().ok()?))
            }
            _ => (rest, None),
        };
        let endpoint = Self::new(host.trim_matches(['[', ']']).to_owned(), None)?;
        if user.is_some_and(|user| !is_safe_word(user, "@")) {
            return None;
        }
        Some(Self { user: user.map(str::to_owned), port, ..endpoint })
    }
}

/// Whether `text` means nothing special to ssh or a shell. The characters of `also` are allowed too.
fn is_safe_word(text: &str, also: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c) || also.contains(c);
    !text.is_empty() && !text.starts_with('-') && text.chars().all(plain)
}

pub(in crate::dump) fn check_flags(flags: &Flags) -> Result<(), Error> {
    let refuse = |message| Err(Error::new(Exit::Unknown, message));
    for (flag, path) in [("--private-key", &flags.private_key), ("--ssh-config", &flags.ssh_config)] {
        if flags.saves()
            && let Some(path) = path
            && let Err(error) = check_readable(&expand_home(path))
        {
            return refuse(format!("could not read {flag} {}: {error}", path.display()));
        }
    }
    match (&flags.ssh_user, &flags.bastion) {
        (Some(user), _) if !is_safe_word(user, "@") => {
            refuse(format!("--ssh-user {user:?} is not a user name"))
        }
        (_, Some(text)) if Endpoint::parse(text).is_none() => {
            refuse(format!("--bastion {text:?} is not [USER@]HOST[:PORT]"))
        }
        _ => Ok(()),
    }
}

/// Opens the file and reads nothing, since it may be a pipe, which can be read only once.
fn check_readable(path: &Path) -> io::Result<()> {
    if fs::File::open(path)?.metadata()?.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    Ok(())
}

fn expand_home(path: &Path) -> PathBuf {
    path.strip_prefix("~")
        .ok()
        .and_then(|rest| Some(env::home_dir()?.join(rest)))
        .unwrap_or_else(|| path.to_owned())
}

/// A path as one word of a config.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", text.replace('%', "%%").replace('\n', " "))
}

/// The config that leads to `targets`, with `user_config` in its middle.
fn config(
    flags: &Flags,
    targets: &[Target],
    bastion: Option<&Endpoint>,
    folder: &Path,
    user_config: &str,
) -> String {
    let line =
        |key: &str, value: Option<String>| value.map(|value| format!("{key} {value}\n")).unwrap_or_default();
    let key =
        flags.private_key.as_deref().map(|key| format!("{}\nIdentitiesOnly yes", quoted(&expand_home(key))));
    let known_hosts = format!("{}\nStrictHostKeyChecking accept-new", quoted(&folder.join("known_hosts")));
    let known_hosts = line("UserKnownHostsFile", flags.ssh_config.is_none().then_some(known_hosts));
    let login = line("IdentityFile", key) + "ControlMaster no\nControlPersist no\n";
    let user = |it: &Endpoint| line("User", it.user.clone().or(flags.ssh_user.clone()));
    let image_user = |it: &Endpoint| format!("User {}\n", it.image_user.as_deref().unwrap_or("ubuntu"));
    let bastion_from_flag = flags.bastion.is_some();

    let (mut before, mut after) = (REQUIRED.to_owned(), String::new());
    if let Some(it) = bastion {
        let (host, socket, port) =
            (&it.host, quoted(&folder.join("jump")), it.port.map(|port| port.to_string()));
        before += &format!("Host {host}\n{login}ControlPath {socket}\n{}{}", user(it), line("Port", port));
        // A jump host that the user names outlives the cluster's instances, so its key is checked as usual.
        if !bastion_from_flag {
            before += &known_hosts;
        }
        after += &format!("Host {host}\n{}", image_user(it));
    }
    for target in targets {
        let endpoint = target.address.and_then(|it| Endpoint::new(it.to_string(), target.image_user.clone()));
        let Some(it) = endpoint else { continue };
        let jump = bastion.filter(|bastion| (bastion_from_flag || !target.public) && bastion.host != it.host);
        let jump = line("ProxyJump", jump.map(|bastion| format!("[{}]", bastion.host)));
        let (required, default) = if bastion_from_flag { (&*jump, "") } else { ("", &*jump) };
        before += &format!("Host {}\n{login}ControlPath none\n{}{known_hosts}{required}", it.host, user(&it));
        after += &format!("Host {}\nCompression yes\n{}{default}", it.host, image_user(&it));
    }
    format!("{before}Host *\n{user_config}\n{after}{DEFAULTS}")
}

/// Writes the config that leads to `targets`, as `config` in a private folder.
pub(super) fn write(flags: &Flags, targets: &[Target], bastion: Option<&Endpoint>) -> io::Result<TempDir> {
    let user_config = flags.ssh_config.as_deref().map(|path| fs::read(expand_home(path))).transpose()?;
    let user_config = user_config.as_deref().map_or(INCLUDE_USER_CONFIG.into(), String::from_utf8_lossy);
    let folder = tempfile::Builder::new().prefix("kops-ssh").tempdir()?;
    #[cfg(unix)]
    fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    fs::write(folder.path().join("config"), config(flags, targets, bastion, folder.path(), &user_config))?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::{super::targets::Priority, *};
    use crate::bundle::BundlePath;

    #[test]
    fn a_bastion_is_a_user_a_host_and_a_port_and_nothing_else() {
        let parts = |text| Endpoint::parse(text).map(|it| (it.user, it.host, it.port));
        assert_eq!(parts("me@[::1]:2222"), Some((Some("me".into()), "::1".into(), Some(2222))));
        assert_eq!([parts("::1"), parts("[::1]")], [0; 2].map(|_| Some((None, "::1".into(), None))));
        for bad in ["", "-oProxyCommand=x", "a b", "a;b", "a\nb", "$(x)@a", "a:port", "*"] {
            assert_eq!(parts(bad), None, "{bad}");
        }
    }

    /// What ssh itself makes of the config. With `-G` it connects to nothing.
    fn settings(words: &str, image_user: Option<&str>, own: &str) -> String {
        let matches = Flags::augment_args(clap::Command::new("dump").no_binary_name(true))
            .get_matches_from(words.split_whitespace());
        let target = Target {
            description: String::new(),
            folder: BundlePath::new(["n"]),
            priority: Priority::Other,
            node: None,
            instance: None,
            running: true,
            address: "::1".parse().ok(),
            public: false,
            image_user: image_user.map(str::to_owned),
        };
        let (flags, folder) = (Flags::from_arg_matches(&matches).unwrap(), tempfile::tempdir().unwrap());
        let (bastion, file) = (Endpoint::parse("127.0.0.2"), folder.path().join("config"));
        fs::write(&file, config(&flags, &[target], bastion.as_ref(), folder.path(), own)).unwrap();
        let output = std::process::Command::new("ssh").arg("-GF").arg(file).arg("::1").output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn flags_come_before_the_users_config_and_that_before_our_defaults() {
        for (words, image_user, own, expected) in [
            ("--ssh-user flag", Some("admin"), "User own", "user flag"),
            ("", Some("admin"), "User own", "user own"),
            ("", Some("admin"), "Host other\nUser own", "user admin"),
            ("", Some("x\nProxyCommand y"), "", "user ubuntu"),
            ("", None, "ForwardAgent yes", "forwardagent no"),
            ("", None, "ProxyCommand tunnel", "proxycommand tunnel"),
            ("", None, "", "stricthostkeychecking accept-new"),
            ("--ssh-config own", None, "StrictHostKeyChecking yes", "stricthostkeychecking true"),
        ] {
            let settings = settings(words, image_user, own);
            assert!(settings.lines().any(|line| line == expected), "{expected} is not in:\n{settings}");
        }
    }
}

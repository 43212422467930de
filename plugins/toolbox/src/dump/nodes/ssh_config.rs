//! The config that `ssh` is run with, and the flags that go into it.
//!
//! All settings go into one generated config, which ssh also hands to its jump. There the first value
//! wins, so it holds what we insist on, then the user's config, then our defaults.

use std::{
    env, fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use kops_cli::{Error, Exit};
use tempfile::TempDir;

use super::targets::Target;
use crate::flags::Flags;

const INSISTED: &str = "Host *\nBatchMode yes\nForwardAgent no\nForwardX11 no\nClearAllForwardings yes\n\
    RequestTTY no\nRemoteCommand none\nPermitLocalCommand no\n";
const USUAL_CONFIGS: &str = "Include ~/.ssh/config\nInclude /etc/ssh/ssh_config\n";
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
        let image_user = image_user.filter(|user| is_word(user, "@"));
        (is_word(&host, "") || host.parse::<IpAddr>().is_ok()).then_some(Self {
            host,
            image_user,
            user: None,
            port: None,
        })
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
        user.is_none_or(|user| is_word(user, "@")).then(|| Self {
            user: user.map(str::to_owned),
            port,
            ..endpoint
        })
    }
}

fn is_word(text: &str, also: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c) || also.contains(c);
    !text.is_empty() && !text.starts_with('-') && text.chars().all(plain)
}

pub(in crate::dump) fn check_flags(flags: &Flags) -> Result<(), Error> {
    let refuse = |message| Err(Error::new(Exit::Unknown, message));
    for (flag, path) in [("--private-key", &flags.private_key), ("--ssh-config", &flags.ssh_config)] {
        let Some(path) = path.as_deref().filter(|_| flags.saves()) else { continue };
        // Nothing is read, since a pipe can be read only once.
        let opened = fs::File::open(expand(path)).and_then(|file| file.metadata());
        if let Err(error) =
            opened.and_then(|it| if it.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { Ok(()) })
        {
            return refuse(format!("could not read {flag} {}: {error}", path.display()));
        }
    }
    match (&flags.ssh_user, &flags.bastion) {
        (Some(user), _) if !is_word(user, "@") => refuse(format!("--ssh-user {user:?} is not a user name")),
        (_, Some(text)) if Endpoint::parse(text).is_none() => {
            refuse(format!("--bastion {text:?} is not [USER@]HOST[:PORT]"))
        }
        _ => Ok(()),
    }
}

fn expand(path: &Path) -> PathBuf {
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

/// The config that leads to `targets`, with `own` as the user's part.
fn config(flags: &Flags, targets: &[Target], bastion: Option<&Endpoint>, folder: &Path, own: &str) -> String {
    let line =
        |key: &str, value: Option<String>| value.map(|value| format!("{key} {value}\n")).unwrap_or_default();
    let key = flags.private_key.as_deref().map(|key| format!("{}\nIdentitiesOnly yes", quoted(&expand(key))));
    let known_hosts = format!("{}\nStrictHostKeyChecking accept-new", quoted(&folder.join("known_hosts")));
    let known_hosts = line("UserKnownHostsFile", flags.ssh_config.is_none().then_some(known_hosts));
    let login = line("IdentityFile", key) + "ControlMaster no\nControlPersist no\n";
    let user = |it: &Endpoint| line("User", it.user.clone().or(flags.ssh_user.clone()));
    let image_user = |it: &Endpoint| format!("User {}\n", it.image_user.as_deref().unwrap_or("ubuntu"));
    let named = flags.bastion.is_some();

    let (mut before, mut after) = (INSISTED.to_owned(), String::new());
    if let Some(it) = bastion {
        let (host, socket, port) =
            (&it.host, quoted(&folder.join("jump")), it.port.map(|port| port.to_string()));
        before += &format!("Host {host}\n{login}ControlPath {socket}\n{}{}", user(it), line("Port", port));
        // A jump host that the user names outlives the cluster's instances, so its key is checked as ever.
        before += if named { "" } else { &known_hosts };
        after += &format!("Host {host}\n{}", image_user(it));
    }
    for target in targets {
        let endpoint = target.address.and_then(|it| Endpoint::new(it.to_string(), target.image_user.clone()));
        let Some(it) = endpoint else { continue };
        let jump = bastion.filter(|bastion| (named || !target.public) && bastion.host != it.host);
        let jump = line("ProxyJump", jump.map(|bastion| format!("[{}]", bastion.host)));
        let (insisted, default) = if named { (&*jump, "") } else { ("", &*jump) };
        before += &format!("Host {}\n{login}ControlPath none\n{}{known_hosts}{insisted}", it.host, user(&it));
        after += &format!("Host {}\nCompression yes\n{}{default}", it.host, image_user(&it));
    }
    format!("{before}Host *\n{own}\n{after}{DEFAULTS}")
}

/// Writes the config that leads to `targets`, as `config` in a private folder.
pub(super) fn write(flags: &Flags, targets: &[Target], bastion: Option<&Endpoint>) -> io::Result<TempDir> {
    let own = flags.ssh_config.as_deref().map(|path| fs::read(expand(path))).transpose()?;
    let own = own.as_deref().map_or(USUAL_CONFIGS.into(), String::from_utf8_lossy);
    let folder = tempfile::Builder::new().prefix("kops-ssh").tempdir()?;
    #[cfg(unix)]
    fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    fs::write(folder.path().join("config"), config(flags, targets, bastion, folder.path(), &own))?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::{super::targets::Rank, *};
    use crate::bundle::Name;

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
            folder: Name::new(["n"]),
            rank: Rank::Other,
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

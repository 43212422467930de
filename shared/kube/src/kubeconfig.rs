//! Loads the kubeconfig files, and selects one cluster entry and one user entry from them.

use std::{
    env, fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use kops_model::{Fault, FaultKind, closest, variable};
use kube::config::{self, AuthInfo, Cluster, Context, KubeconfigError};

use crate::overrides::{Overrides, setup_fault};

/// The merged kubeconfig files.
#[derive(Default, Clone, Debug)]
pub struct Kubeconfig(config::Kubeconfig);

impl Kubeconfig {
    /// Reads the file of `--kubeconfig`, else those of `KUBECONFIG`, else `~/.kube/config`.
    ///
    /// Fails if a file is broken. Only the file of `--kubeconfig` has to exist.
    pub fn load(overrides: &Overrides) -> Result<Self, Fault> {
        if let Some(path) = &overrides.kubeconfig {
            return read_file(path).map(Self).map_err(|error| read_fault(path, &error));
        }
        match variable::path("KUBECONFIG") {
            Some(paths) => Self::merge_existing(env::split_paths(&paths)),
            None => Self::merge_existing(env::home_dir().map(|home| home.join(".kube").join("config"))),
        }
    }

    fn merge_existing(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self, Fault> {
        let mut merged = config::Kubeconfig::default();
        for path in paths.into_iter().filter(|path| !path.as_os_str().is_empty()) {
            let file = match read_file(&path) {
                Ok(file) => file,
                Err(KubeconfigError::ReadConfig(error, _)) if error.kind() == io::ErrorKind::NotFound => {
                    continue;
                }
                Err(error) => return Err(read_fault(&path, &error)),
            };
            merged = merged.merge(file).map_err(|error| read_fault(&path, &error))?;
        }
        Ok(Self(merged))
    }

    /// The `current-context` of the first file that sets one.
    pub fn current_context(&self) -> Option<&str> {
        self.0.current_context.as_deref()
    }

    /// The name of the cluster entry that `context` points to.
    pub fn cluster_of(&self, context: &str) -> Option<&str> {
        self.context(context).map(|context| context.cluster.as_str())
    }

    /// The names of all contexts, in the order of the files.
    pub fn contexts(&self) -> Vec<&str> {
        self.0.contexts.iter().map(|context| context.name.as_str()).collect()
    }

    /// The message for a context that does not exist, with the closest name as a hint.
    pub fn no_such_context(&self, name: &str) -> String {
        let hint = closest(name, self.contexts()).filter(|near| *near != name);
        let hint = hint.map(|near| format!("; did you mean {near:?}?")).unwrap_or_default();
        format!("the kubeconfig has no context {name:?}{hint}")
    }

    fn context(&self, name: &str) -> Option<&Context> {
        self.0.contexts.iter().find(|context| context.name == name)?.context.as_ref()
    }

    /// The cluster and user entries of `context`, else of `--context`, else of the current context.
    /// `--cluster` and `--user` replace the context's choice.
    pub(crate) fn select(
        &self,
        context: Option<&str>,
        flags: &Overrides,
    ) -> Result<(Cluster, AuthInfo), Fault> {
        let missing = |what: &str, name: &str| setup_fault(format!("the kubeconfig has no {what} {name:?}"));
        let context = match context.or(flags.context.as_deref()) {
            Some(name) => Some(self.context(name).ok_or_else(|| setup_fault(self.no_such_context(name)))?),
            None => self.current_context().and_then(|name| self.context(name)),
        };
        let cluster_name = flags.cluster.as_ref().or(context.map(|context| &context.cluster));
        let cluster = self.0.clusters.iter().find(|entry| Some(&entry.name) == cluster_name);
        let user_name = flags.user.as_ref().or(context.and_then(|context| context.user.as_ref()));
        let user = self.0.auth_infos.iter().find(|entry| Some(&entry.name) == user_name);
        if cluster.is_none() && (flags.cluster.is_some() || flags.server.is_none()) {
            return Err(match (cluster_name, self.current_context()) {
                (Some(name), _) => missing("cluster", name),
                (None, Some(name)) => missing("context", name),
                (None, None) => setup_fault("there is no current context; give --context or --server"),
            });
        }
        if let (None, Some(name)) = (user, &flags.user) {
            return Err(missing("user", name));
        }
        Ok((
            cluster.and_then(|entry| entry.cluster.clone()).unwrap_or_default(),
            user.and_then(|entry| entry.auth_info.clone()).unwrap_or_default(),
        ))
    }

    /// The proxy of a cluster entry that has this name or this server.
    pub(crate) fn proxy_for(&self, name: &str, server: &str) -> Option<String> {
        self.0.clusters.iter().find_map(|entry| {
            let cluster = entry.cluster.as_ref()?;
            let is_match = entry.name == name || cluster.server.as_deref() == Some(server);
            if is_match { cluster.proxy_url.clone() } else { None }
        })
    }
}

fn read_file(path: &Path) -> Result<config::Kubeconfig, KubeconfigError> {
    let unreadable = |error| KubeconfigError::ReadConfig(error, path.to_owned());
    let path = std::path::absolute(path).map_err(unreadable)?;
    reject_truncated_utf16(&path).map_err(unreadable)?;
    let mut file = config::Kubeconfig::read_from(&path)?;
    unset_empty_values(&mut file, path.parent().unwrap_or(&path));
    Ok(file)
}

/// `Kubeconfig::read_from` panics on UTF-16 of an odd length, which a line appended by a Unix tool can
/// cause. Only a regular file is checked, because a pipe can be read only once.
fn reject_truncated_utf16(path: &Path) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len().is_multiple_of(2) {
        return Ok(());
    }
    let mut start = Vec::new();
    fs::File::open(path)?.take(2).read_to_end(&mut start)?;
    if matches!(start[..], [0xff, 0xfe] | [0xfe, 0xff]) {
        return Err(io::Error::other("it is not valid UTF-16"));
    }
    Ok(())
}

fn read_fault(path: &Path, error: &KubeconfigError) -> Fault {
    let cause = match error {
        KubeconfigError::ReadConfig(error, _) => error.to_string(),
        error => error.to_string(),
    };
    // After its first line the parser quotes the text around the mistake, which may hold keys.
    let first_line = cause.lines().next().unwrap_or_default();
    Fault::new(FaultKind::Rejected, format!("read the kubeconfig {}", path.display()), first_line)
}

/// kubectl treats an empty value as unset, and `kube` does not. `read_from` has already resolved each
/// path against the file's `folder`, so an empty path now names that folder.
fn unset_empty_values(file: &mut config::Kubeconfig, folder: &Path) {
    file.current_context.take_if(|name| name.is_empty());
    for cluster in file.clusters.iter_mut().filter_map(|entry| entry.cluster.as_mut()) {
        cluster.certificate_authority.take_if(|path| Path::new(path) == folder);
        for value in
            [&mut cluster.certificate_authority_data, &mut cluster.proxy_url, &mut cluster.tls_server_name]
        {
            value.take_if(|value| value.is_empty());
        }
    }
    for user in file.auth_infos.iter_mut().filter_map(|entry| entry.auth_info.as_mut()) {
        for path in [&mut user.client_certificate, &mut user.client_key, &mut user.token_file] {
            path.take_if(|path| Path::new(path) == folder);
        }
    }
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    const FIRST: &str = "
current-context: ''
contexts: [{name: a, context: {cluster: one, user: u}}]
clusters: [{name: one, cluster: {server: 'https://one.test', proxy-url: 'http://proxy.test:3128'}}]
users: [{name: u, user: {tokenFile: token}}]";
    const SECOND: &str = "
current-context: b
contexts: [{name: a, context: {cluster: two}}, {name: b, context: {cluster: two}}]
clusters: [{name: two, cluster: {server: 'https://two.test'}}]";

    fn load(files: &[&[u8]]) -> (tempfile::TempDir, Result<Kubeconfig, Fault>) {
        let dir = tempfile::tempdir().unwrap();
        let path = |index: usize| dir.path().join(format!("config-{index}"));
        files.iter().enumerate().for_each(|(index, bytes)| fs::write(path(index), bytes).unwrap());
        let loaded = Kubeconfig::merge_existing((0..=files.len()).map(path));
        (dir, loaded)
    }

    fn configure(config: &Kubeconfig, flags: Overrides) -> Result<kube::Config, Fault> {
        let (cluster, user) = config.select(None, &flags)?;
        flags.configure(cluster, user)
    }

    #[test]
    fn the_first_file_wins_and_empty_or_missing_ones_add_nothing() {
        let wide: Vec<_> =
            "\u{feff}".encode_utf16().chain(SECOND.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        let config = load(&[b"", FIRST.as_bytes(), &wide]).1.unwrap();
        assert_eq!((config.current_context(), config.cluster_of("a")), (Some("b"), Some("one")));
        assert_eq!(config.contexts(), ["a", "b"]);
        assert_eq!(config.proxy_for("one", "").as_deref(), Some("http://proxy.test:3128"));
    }

    #[test]
    fn a_broken_file_is_named_and_not_quoted() {
        let text = load(&[b"users:\n- name: u\n  user: {token: hunter2\n"]).1.unwrap_err().to_string();
        assert!(text.contains("config-0") && text.contains("line") && !text.contains("hunter2"), "{text}");
    }

    #[test]
    fn a_file_that_is_nested_too_deep_is_refused_by_the_library() {
        let nested = |depth| format!("unknown: {}{}", "[".repeat(depth), "]".repeat(depth));
        assert!(load(&[nested(63).as_bytes()]).1.is_ok());
        for depth in [64, 60_000] {
            let text = load(&[nested(depth).as_bytes()]).1.unwrap_err().to_string();
            assert!(text.contains("config-0"), "{text}");
        }
    }

    #[test]
    fn utf16_with_a_stray_last_byte_is_an_error_that_names_the_file() {
        let text = load(&[b"\xff\xfea\0\n"]).1.unwrap_err().to_string();
        assert!(text.ends_with("config-0: it is not valid UTF-16"), "{text}");
    }

    #[test]
    fn an_empty_path_is_unset() {
        let file = "
contexts: [{name: a, context: {cluster: one, user: u}}]
clusters: [{name: one, cluster: {server: 'https://one.test', certificate-authority: ''}}]
users: [{name: u, user: {client-key: ''}}]";
        let config = load(&[file.as_bytes()]).1.unwrap();
        let (cluster, user) = config.select(Some("a"), &Overrides::default()).unwrap();
        assert_eq!((cluster.certificate_authority, user.client_key), (None, None));
    }

    #[test]
    fn the_file_of_the_flag_must_exist() {
        let kubeconfig = Some(load(&[]).0.path().join("absent"));
        assert!(Kubeconfig::load(&Overrides { kubeconfig, ..Default::default() }).is_err());
    }

    #[test]
    fn flags_pick_entries_and_paths_start_at_the_file() {
        let (dir, config) = load(&[FIRST.as_bytes(), SECOND.as_bytes()]);
        let config = config.unwrap();
        let flags = Overrides { cluster: Some("one".into()), user: Some("u".into()), ..Default::default() };
        let settings = configure(&config, flags).unwrap();
        assert_eq!(settings.cluster_url, "https://one.test/");
        assert_eq!(settings.proxy_url.unwrap(), "http://proxy.test:3128/");
        assert_eq!(settings.auth_info.token_file, dir.path().join("token").to_str().map(String::from));
        let fault =
            configure(&config, Overrides { user: Some("x".into()), ..Default::default() }).unwrap_err();
        assert_eq!(fault.cause, "the kubeconfig has no user \"x\"");
    }

    #[test]
    fn a_server_and_a_token_need_no_file_and_no_token_goes_over_plain_http() {
        let token = |server: &str| {
            let flags =
                Overrides { server: Some(server.into()), token: Some("t".into()), ..Default::default() };
            configure(&Kubeconfig::default(), flags).unwrap().auth_info.token
        };
        assert_eq!(token("api.test:6443").unwrap().expose_secret(), "t");
        assert!(token("http://api.test").is_none());
    }
}

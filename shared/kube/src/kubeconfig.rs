//! Kubeconfig files and kubectl's flags, resolved to one server and one user.

use std::{
    env, fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use kops_model::{Fault, FaultKind, closest, variable, yaml};
use kube::config::{self, AuthInfo, Cluster, Context, NamedAuthInfo, NamedCluster, NamedContext};

use crate::connect::CONNECT_LIMIT;

/// kubectl's flags.
#[derive(Default, Clone, Debug)]
pub struct Overrides {
    /// `--kubeconfig`.
    pub kubeconfig: Option<PathBuf>,
    /// `--context`.
    pub context: Option<String>,
    /// `--cluster`, which names a kubeconfig entry.
    pub cluster: Option<String>,
    /// `--user`.
    pub user: Option<String>,
    /// `--server`.
    pub server: Option<String>,
    /// `--token`.
    pub token: Option<String>,
    /// `--as`.
    pub impersonate: Option<String>,
    /// `--as-uid`.
    pub impersonate_uid: Option<String>,
    /// `--tls-server-name`.
    pub tls_server_name: Option<String>,
    /// `--as-group`.
    pub impersonate_groups: Vec<String>,
    /// `--certificate-authority`.
    pub certificate_authority: Option<PathBuf>,
    /// `--client-certificate`.
    pub client_certificate: Option<PathBuf>,
    /// `--client-key`.
    pub client_key: Option<PathBuf>,
    /// `--insecure-skip-tls-verify`.
    pub insecure_skip_tls_verify: bool,
    /// `--request-timeout`: how long a request may go without progress. Zero means the default.
    pub request_timeout: Option<Duration>,
}

/// The merged kubeconfig files.
#[derive(Default, Clone, Debug)]
pub struct Kubeconfig(config::Kubeconfig);

impl Kubeconfig {
    /// Reads the flag's file, else those of `KUBECONFIG`, else `~/.kube/config`.
    ///
    /// Fails if a file is broken. Only the flag's file has to exist.
    pub fn load(overrides: &Overrides) -> Result<Self, Fault> {
        if let Some(path) = &overrides.kubeconfig {
            return Self::merge([path.clone()], true);
        }
        match variable::path("KUBECONFIG") {
            Some(paths) => Self::merge(env::split_paths(&paths), false),
            None => Self::merge(env::home_dir().map(|home| home.join(".kube").join("config")), false),
        }
    }

    fn merge(paths: impl IntoIterator<Item = PathBuf>, required: bool) -> Result<Self, Fault> {
        let mut merged = config::Kubeconfig::default();
        for path in paths {
            // The parser goes on to quote the lines around a mistake, and those may hold keys.
            let broken = |error: &dyn std::error::Error| {
                let step = format!("read the kubeconfig {}", path.display());
                Fault::new(FaultKind::Rejected, step, error.to_string().lines().next().unwrap_or_default())
            };
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && !required => continue,
                read => read.map_err(|error| broken(&error))?,
            };
            let text = yaml::decode(&bytes).map_err(|error| broken(&error))?;
            let mut file = config::Kubeconfig::from_yaml(&text).map_err(|error| broken(&error))?;
            file.current_context.take_if(|name| name.is_empty());
            anchor_paths(&mut file, &std::path::absolute(&path).map_err(|error| broken(&error))?);
            merged = merged.merge(file).map_err(|error| broken(&error))?;
        }
        Ok(Self(merged))
    }

    /// The name of the current context.
    pub fn current_context(&self) -> Option<&str> {
        self.0.current_context.as_deref()
    }

    /// The name of the cluster entry that `context` points to.
    pub fn cluster_of(&self, context: &str) -> Option<&str> {
        self.context(context).map(|context| context.cluster.as_str())
    }

    /// The names of all contexts.
    pub fn contexts(&self) -> Vec<&str> {
        self.0.contexts.iter().map(|context| context.name.as_str()).collect()
    }

    /// Says that there is no context `name`, and which one may have been meant.
    pub fn no_such_context(&self, name: &str) -> String {
        let hint = closest(name, self.contexts()).filter(|near| *near != name);
        let hint = hint.map(|near| format!("; did you mean {near:?}?")).unwrap_or_default();
        format!("the kubeconfig has no context {name:?}{hint}")
    }

    fn context(&self, name: &str) -> Option<&Context> {
        self.0.contexts.iter().find(|context| context.name == name)?.context.as_ref()
    }

    /// The entries that `context` and the flags select.
    pub(crate) fn select(
        &self,
        context: Option<&str>,
        flags: &Overrides,
    ) -> Result<(Cluster, AuthInfo), Fault> {
        let missing = |what: &str, name: &str| unusable(format!("the kubeconfig has no {what} {name:?}"));
        let context = match context.or(flags.context.as_deref()) {
            Some(name) => Some(self.context(name).ok_or_else(|| unusable(self.no_such_context(name)))?),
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
                (None, None) => unusable("there is no current context; give --context or --server"),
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
            cluster
                .proxy_url
                .clone()
                .filter(|_| entry.name == name || cluster.server.as_deref() == Some(server))
        })
    }
}

/// Makes paths relative to the file that names them, and drops empty values, as kubectl does.
fn anchor_paths(file: &mut config::Kubeconfig, location: &Path) {
    let anchor = |path: &mut Option<String>| {
        let dir = location.parent().unwrap_or(location);
        *path = path.take().filter(|path| !path.is_empty()).map(|path| text(&dir.join(path)));
    };
    for cluster in file.clusters.iter_mut().filter_map(|entry| entry.cluster.as_mut()) {
        anchor(&mut cluster.certificate_authority);
        for value in
            [&mut cluster.certificate_authority_data, &mut cluster.proxy_url, &mut cluster.tls_server_name]
        {
            value.take_if(|value| value.is_empty());
        }
    }
    for user in file.auth_infos.iter_mut().filter_map(|entry| entry.auth_info.as_mut()) {
        [&mut user.client_certificate, &mut user.client_key, &mut user.token_file]
            .into_iter()
            .for_each(anchor);
        if let Some(exec) = &mut user.exec
            && exec.command.as_ref().is_some_and(|command| command.contains(std::path::is_separator))
        {
            anchor(&mut exec.command);
        }
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn unusable(cause: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Rejected, "set up the Kubernetes client", cause)
}

impl Overrides {
    fn apply(&self, cluster: &mut Cluster, user: &mut AuthInfo) {
        for (flag, setting) in [
            (&self.server, &mut cluster.server),
            (&self.tls_server_name, &mut cluster.tls_server_name),
            (&self.impersonate, &mut user.impersonate),
            (&self.impersonate_uid, &mut user.impersonate_uid),
        ] {
            *setting = flag.clone().or(setting.take());
        }
        if self.certificate_authority.is_some() || self.insecure_skip_tls_verify {
            cluster.certificate_authority = self.certificate_authority.as_deref().map(text);
            cluster.certificate_authority_data = None;
            cluster.insecure_skip_tls_verify = Some(self.insecure_skip_tls_verify);
        }
        if let Some(token) = &self.token {
            user.token = Some(token.as_str().into());
            (user.token_file, user.auth_provider, user.username, user.password) = (None, None, None, None);
        }
        if let Some(path) = &self.client_certificate {
            (user.client_certificate, user.client_certificate_data) = (Some(text(path)), None);
        }
        if let Some(path) = &self.client_key {
            (user.client_key, user.client_key_data) = (Some(text(path)), None);
        }
        if !self.impersonate_groups.is_empty() {
            user.impersonate_groups = Some(self.impersonate_groups.clone());
        }
    }

    /// The transport's settings for this cluster and user, with the flags applied.
    pub(crate) fn configure(&self, mut cluster: Cluster, mut user: AuthInfo) -> Result<kube::Config, Fault> {
        self.apply(&mut cluster, &mut user);
        if self.insecure_skip_tls_verify && self.certificate_authority.is_some() {
            return Err(unusable(
                "--certificate-authority and --insecure-skip-tls-verify exclude each other",
            ));
        }
        let server = cluster.server.take().ok_or_else(|| unusable("the cluster entry has no server"))?;
        cluster.server = Some(url(&server, "https")?.to_string());
        let own_proxy = cluster.proxy_url.clone();
        let mut config = kube::Config::try_from(config::Kubeconfig {
            clusters: vec![NamedCluster { cluster: Some(cluster), ..Default::default() }],
            auth_infos: vec![NamedAuthInfo { auth_info: Some(user), ..Default::default() }],
            contexts: vec![NamedContext {
                context: Some(Context { user: Some(String::new()), ..Default::default() }),
                ..Default::default()
            }],
            current_context: Some(String::new()),
            ..Default::default()
        })
        .map_err(|error| unusable(error.to_string()))?;

        // As in kubectl, an entry's own proxy always holds, and the environment's never for loopback.
        let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        let local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let inherited = config.proxy_url.take().filter(|_| !local).map(|proxy| proxy.to_string());
        config.proxy_url = own_proxy.or(inherited).map(|proxy| url(&proxy, "http")).transpose()?;
        if config.cluster_url.scheme_str() == Some("http") {
            // Credentials are never sent in the clear.
            let AuthInfo { impersonate, impersonate_uid, impersonate_groups, .. } = config.auth_info;
            config.auth_info =
                AuthInfo { impersonate, impersonate_uid, impersonate_groups, ..Default::default() };
            config.root_cert = Some(Vec::new());
        }
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_LIMIT);
        Ok(config)
    }
}

fn url(text: &str, scheme: &str) -> Result<http::Uri, Fault> {
    let whole = if text.contains("://") { text.to_owned() } else { format!("{scheme}://{text}") };
    whole.parse().map_err(|error| unusable(format!("{text:?} is not a URL: {error}")))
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
        let loaded = Kubeconfig::merge((0..=files.len()).map(path), false);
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
        assert_eq!(settings.auth_info.token_file, Some(text(&dir.path().join("token"))));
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

//! Logs in to Keystone, renews the token, and finds each service in its catalog.

use std::{path::Path, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use http::HeaderMap;
use kops_model::{Fault, FaultKind, variable};
use serde_json::Value;
use tokio::sync::Mutex;

use super::settings::Settings;
use crate::{
    Sessions, json,
    rest::{
        Access, Client, Request, Service, require_success, secret_header,
        transport::{Transport, Trust},
    },
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);

/// A service of OpenStack.
#[derive(Clone, Copy)]
pub(super) enum Api {
    Nova,
    Neutron,
    Octavia,
    Cinder,
    Glance,
    Swift,
}

impl Api {
    /// The types that a catalog may list it under.
    fn types(self) -> &'static [&'static str] {
        match self {
            Self::Nova => &["compute"],
            Self::Neutron => &["network"],
            Self::Octavia => &["load-balancer"],
            Self::Cinder => &["volumev3", "block-storage"],
            Self::Glance => &["image"],
            Self::Swift => &["object-store"],
        }
    }

    /// A catalog may have Neutron, Octavia and Glance with or without their version.
    fn base(self, url: &str) -> String {
        let url = url.trim_end_matches('/');
        match self {
            Self::Neutron | Self::Octavia => {
                format!("{}/v2.0", url.trim_end_matches("/v2.0").trim_end_matches("/v2"))
            }
            Self::Glance => format!("{}/v2", url.trim_end_matches("/v2")),
            _ => url.into(),
        }
    }
}

/// What a login gave. It lasts until a service refuses its token, which is after an hour by default.
struct Login {
    settings: Settings,
    transport: Arc<Transport>,
    headers: HeaderMap,
    catalog: Value,
}

/// The login that checks certificates, and the one that does not. The cloud and the store share them.
#[derive(Default)]
struct Logins([Mutex<Option<Arc<Login>>>; 2]);

impl Login {
    async fn new(skips_tls_check: bool) -> Result<Self, Fault> {
        let settings = Settings::find()?;
        let is_off = settings.get(&["verify"]).is_some_and(|value| value.eq_ignore_ascii_case("false"));
        let trust = match settings.get(&["cacert"]) {
            _ if skips_tls_check || is_off => Trust::Anyone,
            Some(path) => Trust::bundle("OpenStack's cacert", Path::new(path))?,
            None => Trust::SystemRoots,
        };
        let transport = Arc::new(Transport::new(trust));
        let step = format!("log in to Keystone with {}", settings.source);
        let request = Request::post(step, "auth/tokens").json(&settings.token_request()?);
        let response =
            transport.send(&settings.keystone()?, &HeaderMap::new(), &request, LOGIN_TIMEOUT).await?;
        // Any lasting refusal here must not pass for one of the call that needed the token, such as a 404.
        let response = require_success(response).map_err(|fault| {
            if fault.may_pass() { fault } else { Fault { kind: FaultKind::Credentials, ..fault } }
        })?;
        let token =
            response.header("x-subject-token").ok_or_else(|| response.unexpected(&"it has no token"))?;
        let headers = HeaderMap::from_iter([(
            http::HeaderName::from_static("x-auth-token"),
            secret_header(token, "Keystone's token")?,
        )]);
        Ok(Self {
            settings,
            transport,
            headers,
            catalog: response.json::<Value>()?["token"]["catalog"].clone(),
        })
    }

    fn endpoint(&self, api: Api) -> Result<String, Fault> {
        let region = self.settings.get(&["region_name"]);
        let interface = self.settings.get(&["interface"]).unwrap_or("public").trim_end_matches("URL");
        let is_wanted = |endpoint: &&Value| {
            endpoint["interface"] == interface
                && region.is_none_or(|region| endpoint["region_id"] == region || endpoint["region"] == region)
        };
        let failed = |cause| {
            Fault::new(FaultKind::Rejected, format!("find OpenStack's {} service", api.types()[0]), cause)
        };
        for kind in api.types() {
            let services = json::items(&self.catalog).filter(|service| service["type"] == *kind);
            let found: Vec<_> =
                services.flat_map(|it| json::items(&it["endpoints"])).filter(is_wanted).collect();
            if found.iter().any(|it| it["region_id"] != found[0]["region_id"]) {
                return Err(failed("several regions have one; set OS_REGION_NAME".into()));
            }
            if let Some(url) = found.first().and_then(|endpoint| json::text(&endpoint["url"])) {
                return Ok(api.base(url));
            }
        }
        Err(failed(format!("Keystone lists no {interface} endpoint in {}", region.unwrap_or("any region"))))
    }
}

struct Endpoint {
    api: Api,
    logins: Arc<Logins>,
    skips_tls_check: bool,
}

impl Endpoint {
    fn login(&self) -> &Mutex<Option<Arc<Login>>> {
        &self.logins.0[usize::from(self.skips_tls_check)]
    }
}

impl Service for Endpoint {
    fn access(&self, _: bool) -> BoxFuture<'_, Result<Access, Fault>> {
        Box::pin(async {
            let login = match &mut *self.login().lock().await {
                Some(login) => login.clone(),
                empty => empty.insert(Login::new(self.skips_tls_check).await?.into()).clone(),
            };
            Ok(Access {
                base: login.endpoint(self.api)?,
                headers: login.headers.clone(),
                transport: login.transport.clone(),
            })
        })
    }

    fn renew<'a>(&'a self, refused: &'a HeaderMap) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            // Another call may have renewed it already.
            self.login().lock().await.take_if(|login| login.headers == *refused);
            true
        })
    }
}

pub(super) fn client(api: Api, sessions: &Sessions, skips_tls_check: bool) -> Client {
    Client::new(Endpoint { api, logins: sessions.slot(), skips_tls_check })
}

impl Client {
    /// A client for the project's account in Swift. Its paths begin with a container.
    pub fn swift(sessions: &Sessions) -> Self {
        let skip = variable::text("KOPS_OS_TLS_INSECURE_SKIP_VERIFY");
        client(
            Api::Swift,
            sessions,
            skip.is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true")),
        )
    }
}

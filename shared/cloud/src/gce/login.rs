//! Google's application default credentials, and where its services are.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use google_cloud_auth::credentials::{Builder, CacheableResource, Credentials};
use http::HeaderMap;
use kops_model::{Fault, FaultKind, duration, variable};
use tokio::{sync::Mutex, time::timeout};

use crate::{
    Sessions,
    rest::{
        Access, Client, Service,
        transport::{Transport, install_tls_provider},
    },
};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const TOKEN_TIMEOUT: Duration = Duration::from_secs(10);
const REMEDY: &str = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS";

/// The login that Compute Engine and Cloud Storage share.
#[derive(Default)]
struct Login {
    /// They renew their token by themselves, before it expires.
    credentials: Mutex<Option<Credentials>>,
    transport: Arc<Transport>,
}

impl Login {
    async fn headers(&self) -> Result<HeaderMap, Fault> {
        let failed = |kind, error: &dyn std::error::Error| {
            let fault = Fault::caused_by(kind, "get Google credentials", error);
            Fault { cause: format!("{}; {REMEDY}", fault.cause.replace('\n', " ")), ..fault }
        };
        let credentials = match &mut *self.credentials.lock().await {
            Some(credentials) => credentials.clone(),
            empty => {
                install_tls_provider();
                let built = Builder::default().with_scopes([SCOPE]).build();
                empty.insert(built.map_err(|error| failed(FaultKind::Credentials, &error))?).clone()
            }
        };
        match timeout(TOKEN_TIMEOUT, credentials.headers(Default::default())).await {
            Ok(Ok(CacheableResource::New { data, .. })) => Ok(data),
            // That answers only a request which names an earlier token.
            Ok(Ok(CacheableResource::NotModified)) => Ok(HeaderMap::new()),
            Ok(Err(error)) if error.is_transient() => Err(failed(FaultKind::Transient, &error)),
            Ok(Err(error)) => Err(failed(FaultKind::Credentials, &error)),
            Err(_) => {
                let cause = format!("no token came in {}", duration::show(TOKEN_TIMEOUT));
                Err(failed(FaultKind::Transient, &std::io::Error::other(cause)))
            }
        }
    }
}

struct Google {
    base: String,
    login: Arc<Login>,
    /// An emulator takes no token.
    is_emulator: bool,
}

impl Service for Google {
    fn access(&self, _: bool) -> BoxFuture<'_, Result<Access, Fault>> {
        Box::pin(async {
            let headers = if self.is_emulator { HeaderMap::new() } else { self.login.headers().await? };
            Ok(Access { base: self.base.clone(), headers, transport: self.login.transport.clone() })
        })
    }

    fn renew<'a>(&'a self, refused: &'a HeaderMap) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            // Another call may have renewed it already.
            if !self.is_emulator && self.login.headers().await.is_ok_and(|current| current == *refused) {
                *self.login.credentials.lock().await = None;
            }
            !self.is_emulator
        })
    }
}

/// A client for paths below `/compute/v1`.
pub(super) fn compute(sessions: &Sessions) -> Client {
    let base = variable::text("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE")
        .unwrap_or_else(|| "https://compute.googleapis.com/compute/v1".into());
    Client::new(Google { base, login: sessions.slot(), is_emulator: false })
}

impl Client {
    /// A client for Google Cloud Storage. Its paths begin with `storage/v1` or `upload/storage/v1`.
    pub fn google_storage(sessions: &Sessions) -> Self {
        let emulator = variable::text("STORAGE_EMULATOR_HOST");
        let base = match (&emulator, variable::text("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")) {
            (Some(host), _) if !host.contains("://") => format!("http://{host}"),
            (Some(url), _) => url.clone(),
            (None, url) => url.unwrap_or_else(|| "https://storage.googleapis.com".into()),
        };
        let base = base.trim_end_matches('/').trim_end_matches("/storage/v1").to_owned();
        Self::new(Google { base, login: sessions.slot(), is_emulator: emulator.is_some() })
    }
}

//! Talks to one etcd member: HTTP to its JSON gateway, inside TLS, inside a port-forward to its pod.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use kops_etcd::{
    member_status::{Alarm, MemberStatus, client_port},
    survey::{Answer, Member},
};
use kops_model::{Fault, FaultKind, duration};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tower::BoxError;

use crate::{
    client::Client,
    error::{RequestError, one_line},
    mint::Authority,
    request::MAX_OBJECT_BYTES,
    session::tls_provider,
};

/// It must outlast a `defrag`, and never leaves this process.
const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(18);
/// etcd-manager puts this address into every member's certificate.
const SERVER_NAME: &str = "127.0.0.1";
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// For a compaction or a defragmentation, which take about a minute at etcd's largest size.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_mins(10);

/// A client certificate that an etcd cluster accepts, and the CA that signs its members' own.
#[derive(Clone)]
pub struct EtcdCredentials(TlsConnector);

impl EtcdCredentials {
    /// Signs a certificate in memory with etcd's client CA. All three arguments are in PEM.
    pub fn mint(ca_certificate: &str, ca_key: &str, trusted: &str) -> Result<Self, Fault> {
        let configure = || -> Result<_, Box<dyn Error>> {
            let ca = Authority { certificate_pem: ca_certificate, key_pem: ca_key };
            let (certificate, key) = ca.mint(None, CERTIFICATE_LIFETIME)?;
            let mut roots = RootCertStore::empty();
            for root in CertificateDer::pem_slice_iter(trusted.as_bytes()) {
                roots.add(root?)?;
            }
            let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes())?];
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes())?;
            let builder = ClientConfig::builder_with_provider(tls_provider().into())
                .with_safe_default_protocol_versions()?;
            Ok(builder.with_root_certificates(roots).with_client_auth_cert(chain, key)?)
        };
        match configure() {
            Ok(config) => Ok(Self(Arc::new(config).into())),
            Err(error) => Err(Fault::caused_by(FaultKind::Rejected, "mint a certificate for etcd", &*error)),
        }
    }
}

/// A path, and the body to post to it. Without a body it is a GET.
type Call = (&'static str, Option<Value>);

enum CallError {
    /// The member's node says that nothing listens on its port.
    NotListening(Fault),
    Other(Fault),
}

/// The way to one member. Each method opens a tunnel of its own, and sends nothing twice.
pub struct EtcdClient<'a> {
    client: &'a Client,
    credentials: &'a EtcdCredentials,
    member: &'a Member,
}

impl<'a> EtcdClient<'a> {
    /// Makes no request.
    pub fn new(client: &'a Client, credentials: &'a EtcdCredentials, member: &'a Member) -> Self {
        Self { client, credentials, member }
    }

    /// Asks the member about itself. A fault says nothing about the member, since the way to it may have failed.
    pub async fn status(&self) -> Result<Answer, Fault> {
        let calls = vec![("/v3/maintenance/status", Some(json!({}))), ("/metrics", None)];
        match self.call("ask", calls, STATUS_TIMEOUT).await {
            Ok(bodies) => match MemberStatus::parse(&bodies[0], &bodies[1]) {
                Ok(status) => Ok(Answer::Status(status)),
                Err(error) => Err(RequestError::malformed(&self.step("ask"), error).into()),
            },
            Err(CallError::NotListening(_)) => Ok(Answer::NotListening),
            Err(CallError::Other(fault)) => Err(fault),
        }
    }

    /// Drops the whole cluster's history from before `revision`. It is no error if that is gone already.
    pub async fn compact(&self, revision: u64) -> Result<(), Fault> {
        let body = json!({"revision": revision.to_string(), "physical": true});
        match self.maintain("compact", "/v3/kv/compaction", body).await {
            // The gateway gives this the same code as a revision in the future, which ours cannot be.
            Err(fault) if fault.cause.contains("has been compacted") => Ok(()),
            result => result,
        }
    }

    /// Rewrites the member's database without its free pages. The member serves nothing meanwhile.
    pub async fn defragment(&self) -> Result<(), Fault> {
        self.maintain("defragment", "/v3/maintenance/defragment", json!({})).await
    }

    /// Clears an alarm of the member's cluster.
    pub async fn clear(&self, alarm: &Alarm) -> Result<(), Fault> {
        let body =
            json!({"action": "DEACTIVATE", "memberID": alarm.member_id.to_string(), "alarm": alarm.name});
        self.maintain("clear the alarm of", "/v3/maintenance/alarm", body).await
    }

    async fn maintain(&self, verb: &str, path: &'static str, body: Value) -> Result<(), Fault> {
        let result = self.call(verb, vec![(path, Some(body))], MAINTENANCE_TIMEOUT).await;
        result.map(drop).map_err(|(CallError::NotListening(fault) | CallError::Other(fault))| fault)
    }

    fn step(&self, verb: &str) -> String {
        format!("{verb} etcd {} on {} through a port-forward", self.member.etcd, self.member.node)
    }

    /// Returns one body for each call.
    fn call(
        &self,
        verb: &str,
        calls: Vec<Call>,
        limit: Duration,
    ) -> BoxFuture<'_, Result<Vec<Bytes>, CallError>> {
        let step = self.step(verb);
        Box::pin(async move {
            let fault = |kind, cause: &str| Fault::new(kind, &step, cause);
            let exchange = async {
                let unknown = || CallError::Other(fault(FaultKind::Rejected, "its port is not known"));
                let port = client_port(&self.member.etcd).ok_or_else(unknown)?;
                let (mut tunnel, stream) = self
                    .client
                    .port_forward(&step, &self.member.pod, port)
                    .await
                    .map_err(CallError::Other)?;
                let error = match exchange(&self.credentials.0, stream, calls).await {
                    Ok(Ok(bodies)) => return Ok(bodies),
                    Ok(Err(refusal)) => return Err(CallError::Other(fault(FaultKind::Rejected, &refusal))),
                    Err(error) => error,
                };
                // The container runtime gives its reason only as text.
                Err(match tunnel.error().await {
                    Some(why) if why.to_lowercase().contains("connection refused") => {
                        CallError::NotListening(fault(FaultKind::Transient, &why))
                    }
                    Some(why) => CallError::Other(fault(FaultKind::Transient, &why)),
                    None => CallError::Other(RequestError::from_transport(&step, &*error).into()),
                })
            };
            let late = |_| {
                CallError::Other(fault(
                    FaultKind::Transient,
                    &format!("no answer in {}", duration::show(limit)),
                ))
            };
            timeout(limit, exchange).await.map_err(late)?
        })
    }
}

/// Makes the calls in turn, on one connection. The inner error is what etcd says when it refuses one.
async fn exchange(
    tls: &TlsConnector,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    calls: Vec<Call>,
) -> Result<Result<Vec<Bytes>, String>, BoxError> {
    let stream = tls.connect(ServerName::try_from(SERVER_NAME)?, stream).await?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // It ends with the tunnel.
    tokio::spawn(connection);
    let mut bodies = Vec::new();
    for (path, body) in calls {
        let request = if body.is_some() { Request::post(path) } else { Request::get(path) };
        let body = Full::<Bytes>::from(body.map(|body| body.to_string()).unwrap_or_default());
        sender.ready().await?;
        let response = sender.send_request(request.header(header::HOST, SERVER_NAME).body(body)?).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_OBJECT_BYTES).collect().await?.to_bytes();
        if !status.is_success() {
            let error: Value = serde_json::from_slice(&body).unwrap_or_default();
            let message =
                error["message"].as_str().map_or_else(|| String::from_utf8_lossy(&body), Into::into);
            return Ok(Err(format!("{} (HTTP {})", one_line(&message), status.as_u16())));
        }
        bodies.push(body);
    }
    Ok(Ok(bodies))
}

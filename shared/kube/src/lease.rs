//! Leases: the one that locks a cluster for a roll, and the ones that kubelets renew.
//!
//! A read or a write of the lock is exactly one request, since the lock keeps its own deadlines.

use std::{collections::BTreeMap, time::Duration};

use futures::future::BoxFuture;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease as ApiLease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kops_model::{
    Fault, NodeName,
    lease::{self, AnnotatedLease, Lease},
};
use kube::core::params::{GetParams, PostParams};

use crate::{
    client::Client,
    error::{RequestError, none_if_deleted},
    request::{Request, builder_for, json_body},
};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const NODE_LEASE_NAMESPACE: &str = "kube-node-lease";

impl Client {
    /// The Lease that locks the cluster, if it exists.
    pub async fn lease(&self) -> Result<Option<Lease>, Fault> {
        Ok(self.annotated_lease().await?.map(|found| found.lease))
    }

    /// Like [`Self::lease`], with the annotations by which a roll is steered.
    pub async fn annotated_lease(&self) -> Result<Option<AnnotatedLease>, Fault> {
        let request = self.get_lock_request()?;
        let body = none_if_deleted(async { self.send(&request).await?.bytes().await }.await)?;
        let Some(body) = body else { return Ok(None) };
        Ok(Some(parse_lock(&request.step, &body)?))
    }

    /// Creates the Lease that locks the cluster, or replaces it if `new` has a resource version.
    ///
    /// Fails with a conflict if another client wrote first. After a transient fault it may have been written.
    pub async fn put_lease(&self, new: &Lease) -> Result<Lease, Fault> {
        Ok(self.put_annotated_lease(&new.clone().into()).await?.lease)
    }

    /// Like [`Self::put_lease`], with the annotations by which a roll is steered.
    pub async fn put_annotated_lease(&self, new: &AnnotatedLease) -> Result<AnnotatedLease, Fault> {
        let request = self.put_lock_request(new)?;
        let body = self.send_write(&request).await?;
        Ok(parse_lock(&request.step, &body).map_err(RequestError::into_transient)?)
    }

    /// When the kubelet of `node` last renewed its Lease, if it has one.
    pub async fn heartbeat(&self, node: &NodeName) -> Result<Option<String>, Fault> {
        let renewed = self.read_renew_time(self.node_lease_request(node)?).await?;
        Ok(renewed.map(|time| format!("{time:.6}")))
    }

    fn read_renew_time(&self, request: Request) -> BoxFuture<'_, Result<Option<Timestamp>, Fault>> {
        Box::pin(async move { Ok(none_if_deleted(self.read_json(&request).await)?.and_then(renew_time)) })
    }

    pub(crate) fn node_lease_request(&self, node: &NodeName) -> Result<Request, Fault> {
        let builder = builder_for::<ApiLease>(Some(NODE_LEASE_NAMESPACE));
        self.build_request(format_args!("read the Lease of Node {node}"), || {
            builder.get(node.as_str(), &GetParams::default())
        })
    }

    fn get_lock_request(&self) -> Result<Request, Fault> {
        let builder = builder_for::<ApiLease>(Some(lease::NAMESPACE));
        let request =
            self.build_request(lock_step("read"), || builder.get(lease::NAME, &GetParams::default()))?;
        Ok(request.timeout(LOCK_TIMEOUT))
    }

    fn put_lock_request(&self, new: &AnnotatedLease) -> Result<Request, Fault> {
        let builder = builder_for::<ApiLease>(Some(lease::NAMESPACE));
        let (object, params) = (to_api(new), PostParams::default());
        let request = if new.lease.resource_version.is_empty() {
            self.build_request(lock_step("create"), || builder.create(&params, json_body(&object)?))?
        } else {
            self.build_request(lock_step("update"), || {
                builder.replace(lease::NAME, &params, json_body(&object)?)
            })?
        };
        Ok(request.timeout(LOCK_TIMEOUT))
    }
}

pub(crate) fn renew_time(lease: ApiLease) -> Option<Timestamp> {
    Some(lease.spec?.renew_time?.0)
}

fn lock_step(verb: &str) -> String {
    format!("{verb} Lease {}/{}", lease::NAMESPACE, lease::NAME)
}

fn to_api(AnnotatedLease { lease: lock, request, progress, .. }: &AnnotatedLease) -> ApiLease {
    let annotations: BTreeMap<_, _> =
        [(lease::RECORD, &lock.record), (lease::REQUEST, request), (lease::PROGRESS, progress)]
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value.clone()?)))
            .collect();
    ApiLease {
        metadata: ObjectMeta {
            namespace: Some(lease::NAMESPACE.into()),
            name: Some(lease::NAME.into()),
            resource_version: Some(lock.resource_version.clone()),
            annotations: (!annotations.is_empty()).then_some(annotations),
            ..Default::default()
        },
        spec: Some(LeaseSpec {
            holder_identity: lock.holder.clone(),
            acquire_time: lock.acquired.map(MicroTime),
            renew_time: lock.renewed.map(MicroTime),
            // The API server rejects a duration of zero.
            lease_duration_seconds: (lock.seconds > 0).then(|| lock.seconds.try_into().unwrap_or(i32::MAX)),
            ..Default::default()
        }),
    }
}

fn parse_lock(step: &str, body: &[u8]) -> Result<AnnotatedLease, RequestError> {
    let ApiLease { metadata, spec } =
        serde_json::from_slice(body).map_err(|error| RequestError::malformed(step, error))?;
    // Every field of a Lease is optional, so without this check `{}` would pass for a lock that is free.
    let Some(resource_version) = metadata.resource_version else {
        return Err(RequestError::malformed(step, "the Lease has no resourceVersion"));
    };
    let spec = spec.unwrap_or_default();
    let seconds = spec.lease_duration_seconds.unwrap_or_default();
    let mut annotations = metadata.annotations.unwrap_or_default();
    let mut found = AnnotatedLease::from(Lease {
        resource_version,
        record: annotations.remove(lease::RECORD),
        holder: spec.holder_identity.filter(|holder| !holder.is_empty()),
        acquired: spec.acquire_time.map(|time| time.0),
        renewed: spec.renew_time.map(|time| time.0),
        seconds: seconds.try_into().map_err(|error| RequestError::malformed(step, error))?,
    });
    found.request = annotations.remove(lease::REQUEST);
    found.progress = annotations.remove(lease::PROGRESS);
    Ok(found)
}

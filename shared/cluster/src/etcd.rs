//! Asks etcd's members directly, or else the API whether etcd stores writes.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::{BoxFuture, join_all};
use kops_etcd::{
    member_status::client_ca,
    survey::{Member, Survey},
};
use kops_kube::{Client, EtcdClient, EtcdCredentials};
use kops_model::{Fault, FaultKind, Skipped, snapshot::Snapshot, spec::Cluster};
use kops_store::Store;

use crate::Connection;

const MEMBERS_CHECK: &str = "etcd's leader, size and alarms";
const WRITES_CHECK: &str = "whether etcd stores writes";

/// Certificates for a cluster's etcd, minted in memory from the CAs in its state store.
#[derive(Default)]
pub struct EtcdAccess {
    by_keyset: BTreeMap<&'static str, Result<EtcdCredentials, Fault>>,
}

async fn mint(store: &Store, cluster: &Cluster, keyset: &str) -> Result<EtcdCredentials, Fault> {
    let missing =
        || Fault::new(FaultKind::NotFound, "ask etcd itself", format!("the store has no keyset {keyset}"));
    let ca = store.named_ca(cluster, keyset).await?.ok_or_else(missing)?;
    EtcdCredentials::mint(&ca.certificate_pem, &ca.key_pem, &ca.trusted_pem)
}

impl EtcdAccess {
    pub(crate) fn open<'a>(store: Option<&'a Store>, cluster: &'a Cluster) -> BoxFuture<'a, Self> {
        Box::pin(async move {
            let Some(store) = store else { return Self::default() };
            let keysets: BTreeSet<_> =
                cluster.spec.etcd_clusters.iter().map(|etcd| client_ca(&etcd.name)).collect();
            let mut by_keyset = BTreeMap::new();
            for keyset in keysets {
                by_keyset.insert(keyset, mint(store, cluster, keyset).await);
            }
            Self { by_keyset }
        })
    }

    /// The way to `member`. Fails if we have no certificate for it.
    pub fn client<'a>(&'a self, client: &'a Client, member: &'a Member) -> Result<EtcdClient<'a>, Fault> {
        match self.by_keyset.get(client_ca(&member.etcd)) {
            Some(Ok(credentials)) => Ok(EtcdClient::new(client, credentials, member)),
            Some(Err(fault)) => Err(fault.clone()),
            None => Err(Fault::new(
                FaultKind::NotFound,
                "ask etcd itself",
                "that takes a key from the state store",
            )),
        }
    }

    /// Asks each member that `snapshot` shows to be up. If none of `main` answers, the API is asked whether
    /// etcd stores writes.
    pub async fn survey(&self, client: &Client, snapshot: &Snapshot) -> Survey {
        let mut members = Member::all_in(snapshot);
        let answers =
            join_all(members.iter().map(async |member| self.client(client, member)?.status().await)).await;
        let mut first_fault = None;
        for (member, answer) in members.iter_mut().zip(answers) {
            match answer {
                Ok(answer) => member.answer = answer,
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        let has_main_answered =
            members.iter().any(|member| member.etcd == "main" && member.status().is_some());
        let mut survey = if has_main_answered { Survey::default() } else { survey_through_api(client).await };
        // The tunnel to a sound member hangs if it goes through an API server whose own member is down.
        let may_be_sound = first_fault.as_ref().is_some_and(|fault| fault.kind == FaultKind::Transient);
        let doubt =
            if may_be_sound { "; the fault may be in the API server, and not in this member" } else { "" };
        let stand_in = if has_main_answered || !survey.skipped.is_empty() {
            ""
        } else {
            "; the control plane's Leases show whether main stores writes"
        };
        survey.skipped.extend(
            first_fault.map(|fault| Skipped::new(MEMBERS_CHECK, format!("{fault}{doubt}{stand_in}"))),
        );
        survey.members = members;
        survey
    }
}

/// A survey without members. It shows only whether `main` stores writes.
pub(crate) async fn survey_through_api(client: &Client) -> Survey {
    let mut survey = Survey::default();
    match client.time_without_writes().await {
        Ok(time) => survey.no_write_for = time,
        Err(fault) => survey.skipped.push(Skipped::new(WRITES_CHECK, fault)),
    }
    survey
}

impl Connection {
    /// It has no certificate if the store is absent or cannot be read.
    pub async fn etcd_access(&self) -> &EtcdAccess {
        let open = async || match (self.store().await, self.specs().await) {
            (Ok(store), Ok(specs)) if self.reads_keys => EtcdAccess::open(store, &specs.cluster).await,
            _ => EtcdAccess::default(),
        };
        self.etcd_access.get_or_init(open).await
    }

    /// What etcd says of itself. It is empty if `snapshot` lacks the API.
    pub async fn survey_etcd(&self, snapshot: &Snapshot) -> Survey {
        match self.client().await {
            Ok(client) if snapshot.kube.is_some() => self.etcd_access().await.survey(client, snapshot).await,
            _ => Survey::default(),
        }
    }
}

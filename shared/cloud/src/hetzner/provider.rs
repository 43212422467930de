//! Hetzner Cloud as a [`Provider`].

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use http::Method;
use kops_model::{
    Fault, FaultKind, GroupName, InstanceId, Standing,
    cloud::{Capabilities, Fleet, Machine, Outdated, Power},
    snapshot::Group,
    spec::GroupSpec,
};
use kops_provider::{Depth, Findings, GroupWork, PendingRemoval, Provider, Reading, Removal, async_trait};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::Hetzner;
use crate::{
    etcd_volumes::Holders,
    json,
    rest::{Request, segment, unless_missing},
    server_groups::{CAPABILITIES, Protected},
};

/// How long a drained server gets to shut down. With the two writes, it fits into what the lock allows.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_POLL: Duration = Duration::from_millis(1500);

fn machine(server: &Value) -> Option<(GroupName, Machine)> {
    let (labels, status) = (&server["labels"], json::text(&server["status"]).unwrap_or("unknown"));
    let created = json::text(&server["created"]).and_then(|time| time.parse().ok());
    let mut machine = Machine::new(json::scalar(&server["id"])?.into(), created.unwrap_or_default());
    machine.state = status.into();
    (machine.standing, machine.power) = match status {
        "initializing" | "starting" => (Standing::Starting, Power::Pending),
        "stopping" | "off" => (Standing::InService, Power::Stopped),
        "deleting" => (Standing::Leaving, Power::ShuttingDown),
        _ => (Standing::InService, Power::Running),
    };
    if labels["kops.k8s.io/needs-update"].is_string() {
        machine.outdated = Outdated::Yes("kOps labelled it needs-update".into());
    }
    machine.provider_data = protection(server).map(|remedy| Arc::new(Protected(remedy)) as _);
    Some((json::text(&labels["kops.k8s.io/instance-group"])?.into(), machine))
}

fn protection(server: &Value) -> Option<String> {
    let id = server["id"].as_u64()?;
    (server["protection"]["delete"] == true)
        .then(|| format!("it is protected; run `hcloud server disable-protection {id} delete rebuild`"))
}

fn path(id: &InstanceId) -> String {
    format!("servers/{}", segment(id.as_str()))
}

impl Hetzner {
    async fn server(&self, id: &InstanceId) -> Result<Option<Value>, Fault> {
        let request = Request::get(format!("read the server {id} (GET /servers)"), path(id));
        Ok(unless_missing(self.api.read_json::<Value>(&request).await)?.map(|body| body["server"].clone()))
    }

    async fn what_is_missing(&self, spec: &GroupSpec) -> Result<Option<String>, Fault> {
        if let Some(name) = &spec.machine_type
            && self.list("server_types", &[("name", name)]).await?.is_empty()
        {
            return Ok(Some(format!("server type {name:?}")));
        }
        let Some(image) = &spec.image else { return Ok(None) };
        // A snapshot has no name, and is given by its id.
        let exists = if image.parse::<u64>().is_ok() {
            let request =
                Request::get(format!("find the image {image} (GET /images)"), format!("images/{image}"));
            unless_missing(self.api.read(&request).await)?.is_some()
        } else {
            !self.list("images", &[("name", image), ("include_deprecated", "true")]).await?.is_empty()
        };
        Ok((!exists).then(|| format!("image {image:?}")))
    }

    /// The server is deleted whether or not this succeeds, as in kOps.
    async fn shut_down(&self, id: &InstanceId) -> Result<(), Fault> {
        let step = format!("shut down {id} (POST /servers/actions/shutdown)");
        self.api.write(&Request::post(step, format!("{}/actions/shutdown", path(id)))).await?;
        loop {
            sleep(SHUTDOWN_POLL).await;
            if self.server(id).await?.is_none_or(|server| server["status"] == "off") {
                return Ok(());
            }
        }
    }
}

#[async_trait(?Send)]
impl Provider for Hetzner {
    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    async fn fleet(&self, _: Reading<'_>) -> Result<Fleet, Fault> {
        Ok(self.groups.fleet(self.labelled("servers").await?.iter().filter_map(machine).collect()))
    }

    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        let mut holders = Holders::default();
        for volume in self.labelled("volumes").await? {
            if let Some(etcd) = json::text(&volume["labels"]["kops.k8s.io/volume-role"]) {
                holders.add(etcd, json::scalar(&volume["server"]).map(InstanceId::from));
            }
        }
        Ok(holders.of_all())
    }

    async fn obstacles(&self, work: &[GroupWork<'_>], _: Depth) -> Findings {
        self.groups.obstacles(work, async |spec| self.what_is_missing(spec).await).await
    }

    /// Hetzner has no dry runs. A token that may only read is refused an update that changes nothing, too.
    async fn check_may_remove(&self, id: &InstanceId) -> Result<(), Fault> {
        let request =
            Request::new(Method::PUT, format!("prove the right to change {id} (PUT /servers)"), path(id));
        match self.api.write(&request.json(&Value::Object(Default::default()))).await {
            Err(fault) if matches!(fault.kind, FaultKind::Denied | FaultKind::Credentials) => Err(fault),
            _ => self.groups.prove_refill(id).await,
        }
    }

    async fn prepare_removal<'a>(&'a self, removal: Removal<'a>) -> Result<PendingRemoval<'a>, Fault> {
        let id = &removal.instance.id;
        self.groups.require_proven_refill(id).await?;
        let delete = Request::new(Method::DELETE, format!("delete {id} (DELETE /servers)"), path(id));
        // A protected server can be shut down, and would then be left so.
        if let Some(Protected(remedy)) =
            removal.instance.provider_data.as_ref().and_then(|it| it.downcast_ref())
        {
            return Err(delete.fault(FaultKind::Rejected, remedy));
        }
        Ok(Box::pin(async move {
            if removal.graceful && removal.instance.power == Power::Running {
                _ = timeout(SHUTDOWN_TIMEOUT, self.shut_down(id)).await;
            }
            unless_missing(self.api.write(&delete).await).map(|_| None)
        }))
    }

    async fn refill(&self, group: &Group) -> Result<(), Fault> {
        self.groups.refill(group).await
    }
}

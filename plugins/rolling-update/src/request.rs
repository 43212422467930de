//! `pause`, `resume` and `stop`. They need only the Kubernetes API, and of that only the Lease.

use clap::Args;
use jiff::Timestamp;
use kops_cli::{Error, Exit, Stop, flags::ClusterFlags, output, terminal};
use kops_cluster::Connection;
use kops_model::{
    Fault,
    lease::{AnnotatedLease, Lease},
};
use kops_roll::{
    Leases,
    steering::{Ask, Progress, Request, RequestError, send_request},
};

use crate::status::{facts, progress_facts};

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// Send the request. Without it, only the roll that would get it is shown
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

pub(crate) async fn run(flags: &Flags, ask: Ask, stop: Stop) -> Result<Exit, Error> {
    let located = flags.cluster.locate(false)?;
    let cluster = located.name.clone();
    let lease = TheLease(Connection::new(located));
    let request = Request::new(ask, kops_cli::name_of_this_run(), Timestamp::now());
    let failed = |error| match error {
        RequestError::Fault(fault) => fault.into(),
        error => Error::new(Exit::No, format!("{cluster}: {error}")),
    };
    let verb = match ask {
        Ask::Pause => "pause",
        Ask::Resume => "resume",
        _ => "stop",
    };
    let found = stop.or(async { Ok(lease.annotated_lease().await?) }).await?;
    request.check(found.as_ref()).map_err(failed)?;
    let found = found.unwrap_or_default();
    if let Some(other) = progress(&found).map(|it| it.cluster).filter(|name| *name != cluster) {
        let message = format!("the Kubernetes API belongs to {other}, and not to {cluster}; check --context");
        return Err(Error::new(Exit::Unknown, message));
    }
    if !flags.yes {
        let heading = match &found.lease.holder {
            Some(holder) => format!("{holder} is rolling {cluster}."),
            None => format!("No roll of {cluster} is running, and the next one would start paused."),
        };
        output::print_for_people(&format!(
            "{heading}\n{}\nMust specify --yes to {verb}.\n",
            details(&found)
        ))?;
        return Ok(Exit::Yes);
    }

    let spinner = terminal::bar("{spinner} {wide_msg}", 0, None);
    spinner.set_message(format!("Waiting for the roll to see the request to {verb}"));
    let found = tokio::select! {
        () = stop.requested() => return Err(Error::new(Exit::Stopped, "stopped; the request may have been sent, which `status` shows")),
        result = send_request(&lease, &request) => result.map_err(failed)?,
    };
    drop(spinner);
    let heading = match (ask, &found.lease.holder) {
        (Ask::Resume, None) => format!("No roll of {cluster} is running. The next one will not be paused."),
        (_, None) => format!("The roll of {cluster} has ended."),
        (Ask::Resume, Some(_)) => format!("The roll of {cluster} goes on."),
        (Ask::Pause, Some(_)) => {
            format!("The roll of {cluster} is paused. What is in flight finishes, and nothing new begins.")
        }
        (_, Some(_)) => format!("The roll of {cluster} ends once what is in flight has finished."),
    };
    let details = if ask == Ask::Resume { String::new() } else { details(&found) };
    output::print_for_people(&format!("{heading}\n{details}"))?;
    Ok(Exit::Yes)
}

fn progress(lease: &AnnotatedLease) -> Option<Progress> {
    Progress::parse(lease.progress.as_deref()?)
}

fn details(lease: &AnnotatedLease) -> String {
    facts(progress(lease).iter().flat_map(progress_facts))
}

struct TheLease(Connection);

impl Leases for TheLease {
    async fn lease(&self) -> Result<Option<Lease>, Fault> {
        self.0.client().await?.lease().await
    }

    async fn put_lease(&self, lease: &Lease) -> Result<Lease, Fault> {
        self.0.client().await?.put_lease(lease).await
    }

    async fn annotated_lease(&self) -> Result<Option<AnnotatedLease>, Fault> {
        self.0.client().await?.annotated_lease().await
    }

    async fn put_annotated_lease(&self, new: &AnnotatedLease) -> Result<AnnotatedLease, Fault> {
        self.0.client().await?.put_annotated_lease(new).await
    }
}

//! Runs the collectors concurrently, and saves what they have collected however the run ends.

mod cloud;
mod destination;
mod nodes;
mod resources;
mod specs;
mod summary;

use std::{cell::RefCell, fmt, sync::Arc, time::Duration};

use futures::future::LocalBoxFuture;
use kops_cli::{Error, Exit, Stop, output, terminal};
use kops_cluster::{Connection, Located};
use kops_model::{FaultKind, duration};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use self::{destination::Destination, summary::Summary};
use crate::{
    bundle::{self, Bundle, BundlePath, Status},
    flags::Flags,
    redact::Redactor,
};

/// How many incomplete items get a warning at the end. The index has them all.
const MAX_WARNINGS: usize = 5;

/// What every collector works with. A collector records its failures in the bundle and returns none, and
/// may be dropped at any await.
struct Dump<'a> {
    flags: &'a Flags,
    name: &'a str,
    connection: Connection,
    bundle: &'a Bundle,
    /// The listing for stdout, in kOps' shape. It is filled in as it arrives, and redacted when printed.
    listing: RefCell<serde_json::Map<String, Value>>,
    summary: RefCell<Summary>,
}

/// Why a dump ended before its collectors had finished.
#[derive(Clone, Copy)]
enum EarlyEnd {
    Stopped,
    TimedOut(Duration),
    DiskFull,
}

/// Follows "since".
impl fmt::Display for EarlyEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => f.write_str("it was stopped"),
            Self::TimedOut(timeout) => write!(f, "--timeout {} ran out", duration::show(*timeout)),
            Self::DiskFull => f.write_str("the disk is full"),
        }
    }
}

pub(crate) async fn run(flags: &Flags, stop: Stop) -> Result<Exit, Error> {
    let deadline = Instant::now() + flags.timeout;
    check_flags(flags)?;
    let located = flags.cluster.locate(false)?;
    let name = &located.name;
    let (connection, store_failure) = connect(flags, &located, &stop).await?;

    let destination = Destination::prepare(flags)?;
    let bundle = &Bundle::open(destination.folder(), name, Redactor::new(flags.redact.clone()))
        .map_err(|error| destination.write_error(error))?;
    if let Some(failure) = &store_failure {
        bundle.fail(&BundlePath::new(["kops"]), failure);
    }

    let dump =
        Dump { flags, name, connection, bundle, listing: RefCell::default(), summary: RefCell::default() };
    let early_end = tokio::select! {
        () = dump.collect(store_failure.is_none()) => None,
        () = stop.requested() => Some(EarlyEnd::Stopped),
        () = sleep_until(deadline) => Some(EarlyEnd::TimedOut(flags.timeout)),
        () = bundle.disk_full() => Some(EarlyEnd::DiskFull),
    };
    let is_empty = bundle.items().iter().all(|item| item.status != Status::Ok);
    // The bundle is closed and packed even if stdout cannot be written.
    let printed = dump.print_listing();
    let summary = dump.summary.borrow().render(name, &bundle.items(), early_end, &bundle.redactor);
    bundle.close(&summary).map_err(|error| destination.write_error(error))?;
    destination.pack(bundle, name)?;
    printed?;
    report_outcome(flags, bundle, early_end, is_empty)
}

fn check_flags(flags: &Flags) -> Result<(), Error> {
    let usage = |message| Err(Error::new(Exit::Unknown, message));
    if !flags.saves() && flags.k8s_resources == Some(true) {
        return usage("--k8s-resources needs --dir or --archive");
    }
    if !flags.saves() && !flags.cloud_resources {
        return usage("with --cloud-resources=false there is nothing to dump; pass --dir or --archive");
    }
    nodes::check_flags(flags)
}

/// If the state store cannot be read, this returns a connection without it, and the reason. The cloud's
/// tags and the kube context still lead to everything else. A cluster that is not in the store is an error.
async fn connect(
    flags: &Flags,
    located: &Arc<Located>,
    stop: &Stop,
) -> Result<(Connection, Option<String>), Error> {
    let connection = Connection::new(located.clone())
        .without_keys()
        .with_alternative("`--dir DIR --k8s-resources` still saves what the Kubernetes API has");
    let specs =
        stop.or(async { Ok(tokio::time::timeout(flags.timeout / 2, connection.specs()).await) }).await?;
    let store_failure = match specs {
        Ok(Ok(_)) => return Ok((connection, None)),
        Ok(Err(fault)) if fault.kind == FaultKind::NotFound => return Err(fault.into()),
        Ok(Err(fault)) => fault.to_string(),
        Err(_) => "the state store did not answer in time".to_owned(),
    };
    let mut without_store = located.refreshed();
    without_store.store = None;
    Ok((Connection::new(Arc::new(without_store)), Some(store_failure)))
}

impl Dump<'_> {
    async fn collect(&self, store_is_up: bool) {
        let flags = self.flags;
        let run_if = async |wanted: bool, folder: &str, collector: LocalBoxFuture<'_, ()>| {
            if wanted {
                self.bundle.track(&BundlePath::new([folder]), collector).await;
            }
        };
        futures::join!(
            run_if(flags.cloud_resources, "cloud", Box::pin(cloud::collect(self))),
            run_if(flags.saves() && store_is_up, "kops", Box::pin(specs::collect(self))),
            run_if(flags.saves(), "nodes", Box::pin(nodes::collect(self))),
            run_if(
                flags.saves() && flags.wants_resources(),
                "cluster-info",
                Box::pin(resources::collect(self))
            ),
            async {
                if flags.saves() {
                    summary::collect(self).await;
                }
            },
        );
    }

    /// Prints the listing, and keeps a copy in the bundle.
    fn print_listing(&self) -> Result<(), Error> {
        let (mut listing, syntax) = (Value::Object(self.listing.take()), self.flags.output);
        // An empty listing would claim that the cloud has nothing.
        let was_read =
            |item: &bundle::Item| item.status == Status::Ok && item.path.as_str().starts_with("cloud/");
        if !self.bundle.items().iter().any(was_read) {
            return Ok(());
        }
        self.bundle.redactor.object(&mut listing);
        let text = syntax.render(&listing);
        let mut copy = self
            .bundle
            .create_document(&BundlePath::new(["cloud", &format!("listing.{}", syntax.extension())]));
        copy.write(text.as_bytes());
        copy.finish();
        output::print(&text)
    }
}

/// Prints what is missing and where the bundle is, and chooses the exit code.
fn report_outcome(
    flags: &Flags,
    bundle: &Bundle,
    early_end: Option<EarlyEnd>,
    is_empty: bool,
) -> Result<Exit, Error> {
    let incomplete = bundle.incomplete_items();
    for item in incomplete.iter().take(MAX_WARNINGS) {
        terminal::say(&terminal::one_line(&format!(
            "Warning: {}: {}",
            item.path.as_str(),
            item.error.as_deref().unwrap_or_default()
        )));
    }
    if let Some(place) = flags.archive.as_ref().or(flags.dir.as_ref()) {
        let files = bundle.items().iter().filter(|item| item.written).count();
        terminal::say(&format!(
            "Saved {files} file(s) in {}; start with {}.",
            place.display(),
            bundle::SUMMARY
        ));
    }
    let because = early_end.map(|end| format!(", since {end}")).unwrap_or_default();
    let partial = format!("the dump is partial{because}: {} item(s) failed or were cut", incomplete.len());
    match early_end {
        Some(EarlyEnd::Stopped) => Err(Error::new(Exit::Stopped, partial)),
        _ if is_empty => Err(Error::new(Exit::Unknown, format!("nothing could be collected{because}"))),
        Some(EarlyEnd::DiskFull) => Err(Error::new(Exit::No, partial)),
        None if incomplete.is_empty() => Ok(Exit::Yes),
        _ if flags.strict => Err(Error::new(Exit::No, partial)),
        _ => {
            terminal::say(&format!("Warning: {partial}."));
            Ok(Exit::Yes)
        }
    }
}

//! Collects files from the nodes concurrently: over SSH, or else through the node proxy and the console.

mod files;
mod frames;
mod proxy;
mod ssh;
mod ssh_config;
mod targets;

use futures::{StreamExt, stream};
use kops_cli::terminal;
use kops_model::duration;
use tokio::time::timeout;

pub(super) use self::ssh_config::check_flags;
use self::{
    ssh::{Failure, Ssh},
    targets::{Priority, Target},
};
use super::Dump;
use crate::bundle::{BundlePath, Status};

pub(super) async fn collect(dump: &Dump<'_>) {
    let (flags, bundle) = (dump.flags, dump.bundle);
    let (mut targets, bastion) = targets::find(dump).await;
    let control_plane = targets.iter().filter(|target| target.priority == Priority::ControlPlane).count();
    let left_out = targets.split_off(flags.max_nodes.max(control_plane).min(targets.len()));
    if !left_out.is_empty() {
        let note = format!("--max-nodes {} leaves out {} node(s)", flags.max_nodes, left_out.len());
        terminal::say(&format!("Note: {note}."));
        bundle.skip(&BundlePath::new(["nodes", "left-out"]), note);
    }
    dump.summary.borrow_mut().nodes =
        Some(targets.iter().map(|it| (it.folder.clone(), it.description.clone())).collect());
    if targets.is_empty() {
        return;
    }
    for target in &targets {
        bundle.fail(&target.folder, "the dump ended before this node's turn");
    }

    let total = targets.len();
    let bar = terminal::bar("Nodes     [{bar:30}] {pos}/{len}", total, None);
    terminal::log_without_bars(&format!("Visiting {total} node(s), up to {} at once.", flags.parallel));
    let ssh = Ssh::prepare(flags, &targets, bastion).await;
    let mut visits = stream::iter(&targets)
        .map(|target| {
            bundle.track(&target.folder, async {
                if timeout(flags.node_dump_timeout, visit(dump, &ssh, target)).await.is_err() {
                    let limit = duration::show(flags.node_dump_timeout);
                    let why = format!("--node-dump-timeout {limit} ran out");
                    bundle.record(&target.folder, Status::Truncated, Some(&why));
                }
            })
        })
        .buffer_unordered(flags.parallel.get());
    let mut done = 0_usize;
    while visits.next().await.is_some() {
        done += 1;
        bar.inc(1);
        if done == total || done.is_multiple_of(total.div_ceil(5).max(10)) {
            terminal::log_without_bars(&format!("Visited {done} of {total} node(s)."));
        }
    }
}

/// The console is saved for an instance that is stopped, has never joined, or refuses the login.
async fn visit(dump: &Dump<'_>, ssh: &Result<Ssh, String>, target: &Target) {
    let name = target.folder.join("ssh");
    if !target.running {
        dump.bundle.skip(&name, "the instance is not running");
        return save_console(dump, target).await;
    }
    let never_joined = target.priority == Priority::NeverJoined;
    let save_console_if = async |wanted| {
        if wanted {
            save_console(dump, target).await;
        }
    };
    let from_node = async {
        let outcome = match ssh {
            Ok(ssh) => ssh.collect(dump, target).await,
            Err(why) => Err(Failure::NotStarted(why.clone())),
        };
        match outcome {
            Ok(()) => {}
            Err(Failure::Disconnected(why)) => dump.bundle.fail(&name, why),
            Err(Failure::NotStarted(why)) => {
                dump.bundle.fail(&name, why);
                futures::join!(proxy::collect(dump, target), save_console_if(!never_joined));
            }
        }
    };
    futures::join!(from_node, save_console_if(never_joined));
}

async fn save_console(dump: &Dump<'_>, target: &Target) {
    let Some(id) = &target.instance else { return };
    let name = target.folder.join("console.log");
    if dump.connection.inventory().await.is_ok_and(|cloud| !cloud.has_consoles()) {
        return dump.bundle.skip(&name, "this cloud does not give a console as text");
    }
    match async { dump.connection.inventory().await?.console(id).await }.await {
        Ok(text) => dump.bundle.save_text(&name, text.as_bytes()),
        Err(fault) => dump.bundle.fail(&name, fault),
    }
}

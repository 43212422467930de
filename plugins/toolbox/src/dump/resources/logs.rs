//! The logs of containers, current and previous, streamed from their kubelets through the API.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use futures::{StreamExt, stream};
use kops_cli::terminal;
use kops_kube::Client;
use kops_model::{Fault, FaultKind};
use serde_json::Value;

use super::{Dump, each, text, top};
use crate::bundle::Name;

/// The most kubelets that are read at once, each for one log at a time.
const MOST_AT_ONCE: usize = 16;
/// After this many logs in a row got no answer, the node's other logs are not asked for.
const STRIKES: usize = 2;
/// Stands for a set of logs in the index. No pod or namespace can have this name.
const ALL: &str = "pod_logs";

struct Log {
    namespace: Box<str>,
    pod: Box<str>,
    container: Box<str>,
    previous: bool,
}

/// The logs to fetch, by node.
#[derive(Default)]
pub(super) struct Logs(BTreeMap<String, Vec<Log>>);

impl Logs {
    /// Notes the logs that a pod may have.
    pub(super) fn add(&mut self, pod: &Value) {
        let node = text(pod, "/spec/nodeName");
        if node.is_empty() {
            return;
        }
        let logs = self.0.entry(node.into()).or_default();
        for (containers, statuses) in
            [("initContainers", "initContainerStatuses"), ("containers", "containerStatuses")]
        {
            for container in each(&pod["spec"][containers]) {
                let status = each(&pod["status"][statuses]).find(|it| it["name"] == container["name"]);
                let status = status.unwrap_or(&Value::Null);
                let restarted = status["restartCount"].as_u64().is_some_and(|count| count > 0);
                let has_run = restarted || status["lastState"]["terminated"].is_object();
                let started = has_run || status["state"]["waiting"].is_null();
                let wanted = [(false, started), (true, restarted)].into_iter().filter(|(_, wanted)| *wanted);
                logs.extend(wanted.map(|(previous, _)| Log {
                    namespace: text(pod, "/metadata/namespace").into(),
                    pod: text(pod, "/metadata/name").into(),
                    container: text(container, "/name").into(),
                    previous,
                }));
            }
        }
    }

    pub(super) async fn save(self, dump: &Dump<'_>, client: &Client) {
        let count = self.0.values().map(Vec::len).sum();
        let bar = terminal::bar("Pod logs  [{bar:30}] {pos}/{len}", count, None);
        terminal::log_without_bars(&format!("Fetching {count} pod log(s) from {} node(s).", self.0.len()));
        // If time runs out, the system's own logs should be the ones that we have.
        let mut nodes: Vec<_> = self.0.into_iter().collect();
        nodes.sort_by_cached_key(|(_, logs)| Reverse(logs.iter().filter(|log| log.is_system()).count()));
        let denied = RefCell::new(BTreeSet::new());
        let visit = async |(node, mut logs): (String, Vec<Log>)| {
            logs.sort_by_key(|log| !log.is_system());
            let mut strikes = 0;
            for log in logs {
                bar.inc(1);
                if denied.borrow().contains(&log.namespace) {
                    continue;
                }
                if strikes == STRIKES {
                    dump.bundle
                        .fail(&log.name(), format_args!("not asked for, since {node} does not answer"));
                    continue;
                }
                let fault = log.save(dump, client).await.err();
                strikes = if fault.as_ref().is_some_and(Fault::may_pass) { strikes + 1 } else { 0 };
                match fault {
                    None => {}
                    Some(fault) if fault.kind == FaultKind::Denied => {
                        dump.bundle.fail(&top().join(&log.namespace).join(ALL), fault);
                        denied.borrow_mut().insert(log.namespace);
                    }
                    // The pod has gone since it was listed, or the container has no such run.
                    Some(fault)
                        if fault.kind == FaultKind::NotFound || fault.cause.ends_with("(HTTP 400)") =>
                    {
                        dump.bundle.skip(&log.name(), fault.cause);
                    }
                    Some(fault) => dump.bundle.fail(&log.name(), fault),
                }
            }
        };
        let at_once = dump.flags.parallel.get().min(MOST_AT_ONCE);
        dump.bundle.during(&top().join(ALL), stream::iter(nodes).for_each_concurrent(at_once, visit)).await;
    }
}

impl Log {
    fn is_system(&self) -> bool {
        &*self.namespace == "kube-system"
    }

    fn name(&self) -> Name {
        // A pod may be called `secrets.yaml`, as a list beside its folder is.
        let apart = if self.pod.ends_with(".yaml") || self.pod.ends_with(".json") { "_pod" } else { "" };
        let file = format!("{}{}.log", self.container, if self.previous { ".previous" } else { "" });
        top().join(&self.namespace).join(&format!("{}{apart}", self.pod)).join(&file)
    }

    /// Fails only if no byte came. Then there is no file, and the outcome is the caller's to record.
    async fn save(&self, dump: &Dump<'_>, client: &Client) -> Result<(), Fault> {
        let Self { namespace, pod, container, previous } = self;
        let mut path = format!("/api/v1/namespaces/{namespace}/pods/{pod}/log?container={container}");
        path.extend(previous.then_some("&previous=true"));
        path.extend(dump.flags.since.map(|since| format!("&sinceSeconds={}", since.as_secs().max(1))));
        let start = || dump.bundle.log(&self.name(), dump.flags.max_file_size);
        let mut writer = None;
        let sink = |bytes: &[u8]| writer.get_or_insert_with(start).write(bytes);
        match (client.download("read a pod's log", &path, sink).await, writer) {
            (Ok(()), writer) => writer.unwrap_or_else(start).finish(),
            (Err(fault), Some(writer)) => writer.abandon(fault),
            (Err(fault), None) => return Err(fault),
        }
        Ok(())
    }
}

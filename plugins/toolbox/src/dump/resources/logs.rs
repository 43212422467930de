//! The logs of containers, current and previous, streamed from their kubelets through the API.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use futures::{StreamExt, stream};
use kops_cli::terminal;
use kops_kube::{Client, RequestError};
use kops_model::{Fault, FaultKind};
use serde_json::Value;

use super::{Dump, cluster_info};
use crate::{
    bundle::BundlePath,
    json::{elements, text},
};

/// The most kubelets that are read at once, each for one log at a time.
const MAX_CONCURRENT_NODES: usize = 16;
/// After this many logs in a row got no answer, the node's other logs are not asked for.
const MAX_UNANSWERED: usize = 2;
/// Stands for a set of logs in the index. No pod or namespace can have this name.
const ALL_LOGS: &str = "pod_logs";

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
    /// Adds the logs that a pod may have.
    pub(super) fn add(&mut self, pod: &Value) {
        let node = text(pod, "/spec/nodeName");
        if node.is_empty() {
            return;
        }
        let logs = self.0.entry(node.into()).or_default();
        for (containers, statuses) in
            [("initContainers", "initContainerStatuses"), ("containers", "containerStatuses")]
        {
            for container in elements(&pod["spec"][containers]) {
                let status = elements(&pod["status"][statuses]).find(|it| it["name"] == container["name"]);
                let status = status.unwrap_or(&Value::Null);
                let restarted = status["restartCount"].as_u64().is_some_and(|count| count > 0);
                let has_run = restarted || status["lastState"]["terminated"].is_object();
                let started = has_run || status["state"]["waiting"].is_null();
                let log = |previous| Log {
                    namespace: text(pod, "/metadata/namespace").into(),
                    pod: text(pod, "/metadata/name").into(),
                    container: text(container, "/name").into(),
                    previous,
                };
                if started {
                    logs.push(log(false));
                }
                if restarted {
                    logs.push(log(true));
                }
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
        let fetch_from_node = async |(node, mut logs): (String, Vec<Log>)| {
            logs.sort_by_key(|log| !log.is_system());
            let mut unanswered = 0;
            for log in logs {
                bar.inc(1);
                if denied.borrow().contains(&log.namespace) {
                    continue;
                }
                if unanswered == MAX_UNANSWERED {
                    dump.bundle
                        .fail(&log.name(), format_args!("not asked for, since {node} does not answer"));
                    continue;
                }
                let Err(error) = log.save(dump, client).await else {
                    unanswered = 0;
                    continue;
                };
                // 404: the pod has gone since it was listed. 400: the container has no such run.
                let has_no_log = matches!(error.status(), Some(400 | 404));
                let fault = Fault::from(error);
                unanswered = if fault.may_pass() { unanswered + 1 } else { 0 };
                if fault.kind == FaultKind::Denied {
                    dump.bundle.fail(&cluster_info().join(&log.namespace).join(ALL_LOGS), fault);
                    denied.borrow_mut().insert(log.namespace);
                } else if has_no_log {
                    dump.bundle.skip(&log.name(), fault.cause);
                } else {
                    dump.bundle.fail(&log.name(), fault);
                }
            }
        };
        let limit = dump.flags.parallel.get().min(MAX_CONCURRENT_NODES);
        dump.bundle
            .track(
                &cluster_info().join(ALL_LOGS),
                stream::iter(nodes).for_each_concurrent(limit, fetch_from_node),
            )
            .await;
    }
}

impl Log {
    fn is_system(&self) -> bool {
        &*self.namespace == "kube-system"
    }

    fn name(&self) -> BundlePath {
        // A pod called `secrets.yaml` must not get the path of its namespace's list of Secrets.
        let suffix = if self.pod.ends_with(".yaml") || self.pod.ends_with(".json") { "_pod" } else { "" };
        let file = format!("{}{}.log", self.container, if self.previous { ".previous" } else { "" });
        cluster_info().join(&self.namespace).join(&format!("{}{suffix}", self.pod)).join(&file)
    }

    /// Fails only if no byte came. Then there is no file, and the outcome is the caller's to record.
    async fn save(&self, dump: &Dump<'_>, client: &Client) -> Result<(), RequestError> {
        let Self { namespace, pod, container, previous } = self;
        let mut path = format!("/api/v1/namespaces/{namespace}/pods/{pod}/log?container={container}");
        if *previous {
            path += "&previous=true";
        }
        if let Some(since) = dump.flags.since {
            path += &format!("&sinceSeconds={}", since.as_secs().max(1));
        }
        let start = || dump.bundle.create_log(&self.name(), dump.flags.max_file_size);
        let mut writer = None;
        let sink = |bytes: &[u8]| writer.get_or_insert_with(start).write(bytes);
        match (client.download_with_status("read a pod's log", &path, sink).await, writer) {
            (Ok(()), writer) => writer.unwrap_or_else(start).finish(),
            (Err(error), Some(writer)) => writer.fail(Fault::from(error)),
            (Err(error), None) => return Err(error),
        }
        Ok(())
    }
}

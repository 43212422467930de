//! A stand-in for `kops update cluster`, on the clouds where that is what creates servers.

use super::wire::Reply;
use super::{CloudKind, State, World};
use crate::Lab;
use crate::store::KOPS_VERSION;

impl World {
    /// Each group that lacks servers, with how many it has. One that is being deleted still counts.
    fn short_groups(&self) -> Vec<(String, usize)> {
        let count = |name: &str| {
            self.servers.iter().filter(|it| it.group == name && it.state != State::Failed).count()
        };
        let short = self.groups.iter().filter(|(name, group)| count(name) < group.size);
        short.map(|(name, _)| (name.clone(), count(name))).collect()
    }

    pub(super) fn run_kops(&mut self, arguments: &str) -> Reply {
        self.kops_runs.push(arguments.into());
        let has = |argument: &str| arguments.split(' ').any(|it| it == argument);
        match &self.kops_error {
            _ if has("version") => Reply::bytes(200, KOPS_VERSION),
            Some(error) => Reply::bytes(500, format!("Error: {error}\n")),
            None if !has(&format!("--name={}", Lab::CLUSTER)) || !has("--create-kube-config=false") => {
                Reply::bytes(500, "Error: this would update another cluster, or overwrite the kubeconfig\n")
            }
            None if has("--yes") => self.apply(),
            None => Reply::bytes(200, self.dry_run()),
        }
    }

    fn dry_run(&self) -> String {
        let (mut creations, mut changes) = (String::new(), String::new());
        for (name, count) in self.short_groups() {
            let size = self.groups[&name].size;
            match self.kind {
                CloudKind::Hetzner if count > 0 => {
                    changes += &format!("  ServerGroup/{name}\n  \tCount\t {count} -> {size}\n\n")
                }
                CloudKind::Hetzner => creations += &format!("  ServerGroup/{name}\n  \tCount\t{size}\n\n"),
                _ => creations += &format!("  Instance/{name}-{size}\n  \tFlavor\tsmall\n\n"),
            }
        }
        changes.extend(
            self.drained_members()
                .iter()
                .filter(|it| it.starts_with(Lab::CLUSTER))
                .map(|it| format!("  PoolAssociation/{it}\n  \tWeight\t 0 -> 1\n\n")),
        );
        changes.extend(
            self.pending_changes.iter().map(|task| format!("  {task}\n  \tContents\t old -> new\n\n")),
        );
        let sections = [("Will create resources:\n", creations), ("Will modify resources:\n", changes)];
        match String::from_iter(
            sections.iter().filter(|it| !it.1.is_empty()).flat_map(|(heading, tasks)| [*heading, tasks]),
        ) {
            report if report.is_empty() => "No changes need to be applied\n".into(),
            report => report + "Must specify --yes to apply changes\n",
        }
    }

    fn apply(&mut self) -> Reply {
        self.pending_changes.clear();
        let harmed = self.servers.iter().filter(|it| it.is_in_error && it.state == State::Running);
        self.violations.extend(harmed.map(|server| format!("kOps deleted {}, which ran", server.name)));
        self.servers.retain(|server| server.state != State::Failed && !server.is_in_error);
        for (name, count) in self.short_groups() {
            let group = self.groups[&name].clone();
            // Hetzner refuses the request. Nova takes it, and leaves a server in error.
            if group.launch_error.is_none() || self.kind == CloudKind::OpenStack {
                (count..group.size).for_each(|_| _ = self.launch(&name, None));
            }
            if let Some(error) = group.launch_error {
                return Reply::bytes(500, format!("Error: could not create a server: {error}\n"));
            }
        }
        self.add_api_members();
        Reply::bytes(200, "Cluster changes have been applied to the cloud.\n")
    }
}

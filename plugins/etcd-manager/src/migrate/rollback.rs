//! `migrate --rollback`: restores the saved originals, from the state store alone.

use kops_cli::{Error, Exit, table, terminal};
use kops_model::{Fault, FaultKind, GroupName};
use serde::Serialize;

use super::{Flags, saved::Saved};
use crate::sources::Sources;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum State {
    /// It is the original already.
    Original,
    /// It is ours, and `--yes` would restore it.
    Migrated,
    Restored,
    /// kOps or someone else has changed it since, so it is not ours to overwrite.
    Rewritten,
    Failed,
}

#[derive(Serialize)]
struct Entry {
    group: GroupName,
    url: String,
    state: State,
}

#[derive(Serialize)]
struct Rollback {
    manifests: Vec<Entry>,
}

pub(super) async fn run(flags: &Flags, sources: &Sources) -> Result<Exit, Error> {
    // In an outage every manifest that can be restored helps, so one that cannot stops no other.
    let (mut manifests, mut faults, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
    for saved in Saved::each(sources).await? {
        let Ok(saved) = saved.map_err(|fault| faults.push(fault.to_string())) else { continue };
        let state = roll_back(&saved, sources, flags.yes).await.unwrap_or_else(|fault| {
            faults.push(fault.to_string());
            State::Failed
        });
        if state == State::Rewritten && flags.yes {
            refusals.push(format!(
                "refusing to overwrite {}, which has been rewritten since it was migrated",
                saved.url
            ));
        }
        manifests.push(Entry { group: saved.group, url: saved.url, state });
    }
    let rollback = Rollback { manifests };
    if faults.is_empty() || !rollback.manifests.is_empty() {
        flags.output.print(&rollback, || rollback.render(&sources.specs.cluster.name))?;
    }
    let problems = [faults, refusals].concat();
    if !problems.is_empty() {
        return Err(Error::new(if flags.yes { Exit::No } else { Exit::Unknown }, problems.join("\n")));
    }
    Ok(if flags.exit_code && rollback.groups(State::Migrated).is_some() { Exit::No } else { Exit::Yes })
}

async fn roll_back(saved: &Saved, sources: &Sources, yes: bool) -> Result<State, Fault> {
    match sources.store.read_url(&saved.url).await? {
        Some(bytes) if bytes == saved.original.as_bytes() => return Ok(State::Original),
        Some(bytes) if bytes == saved.migrated.as_bytes() => {}
        _ => return Ok(State::Rewritten),
    }
    if let Ok(Some(why)) = sources.store.why_acl_unknown(&saved.url).await {
        terminal::say(&format!(
            "Warning: {why}; it gets the bucket's default unless KOPS_STATE_S3_ACL is set"
        ));
    }
    if !yes {
        return Ok(State::Migrated);
    }
    match saved.restore(sources).await {
        Err(fault) if fault.kind == FaultKind::Conflict => Ok(State::Rewritten),
        result => result.map(|()| State::Restored),
    }
}

impl Rollback {
    fn groups(&self, state: State) -> Option<String> {
        let mut groups: Vec<_> = self
            .manifests
            .iter()
            .filter(|entry| entry.state == state)
            .map(|entry| entry.group.as_str())
            .collect();
        groups.sort_unstable();
        groups.dedup();
        (!groups.is_empty()).then(|| groups.join(","))
    }

    fn render(&self, cluster: &str) -> String {
        if self.manifests.is_empty() {
            return "No originals are saved, so there is nothing to roll back.\n".into();
        }
        let rows = self.manifests.iter().map(|entry| {
            vec![entry.group.to_string(), format!("{:?}", entry.state).to_lowercase(), entry.url.clone()]
        });
        let closing = match (self.groups(State::Restored), self.groups(State::Migrated)) {
            (Some(groups), _) => format!(
                "\nA node loads its manifests when it boots. Reboot or replace those that need the originals:\n  \
                 kubectl kops-rolling-update --name {cluster} --instance-group {groups} --force --yes\n\
                 If the API is down, name one broken group at a time and add --cloudonly.\n"
            ),
            (None, Some(_)) => "\nMust specify --yes to roll back.\n".into(),
            (None, None) => "\nThere is nothing to restore.\n".into(),
        };
        table::render(&["GROUP", "STATE", "MANIFEST"], rows) + &closing
    }
}

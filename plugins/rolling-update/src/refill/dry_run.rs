//! Reads the report of `kops update cluster` without `--yes`. It has no other form than text.

use crate::kops::NO_CHANGES;

/// The last line of a report that has changes.
const HAS_CHANGES: &str = "Must specify --yes to apply changes";
const MAX_NAMED: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Create,
    Modify,
    Delete,
    /// What only `--prune` deletes, and text outside the report.
    Other,
}

struct Change<'a> {
    section: Section,
    /// Such as `Instance/nodes-1`.
    task: &'a str,
    fields: Vec<&'a str>,
    /// Whether it is about a server in error.
    has_failed: bool,
}

impl Change<'_> {
    /// Whether it only makes up for a server that is missing or has failed.
    fn is_refill(&self) -> bool {
        let only = |field| self.fields == [field];
        match (self.section, self.task.split('/').next().unwrap_or_default()) {
            (Section::Create, "Instance" | "Port" | "FloatingIP" | "PoolAssociation") => true,
            // On Hetzner this is a group without servers.
            (Section::Create, "ServerGroup") => self.fields.contains(&"Count"),
            (Section::Modify, "ServerGroup") => only("Count"),
            (Section::Modify, "PoolAssociation") => only("Weight"),
            (Section::Modify, "Instance") => self.has_failed,
            _ => false,
        }
    }
}

fn changes(report: &str) -> Vec<Change<'_>> {
    let (mut section, mut changes) = (Section::Other, Vec::<Change>::new());
    for line in report.lines().filter(|line| !line.trim().is_empty()) {
        match (line.strip_prefix("  \t"), line.strip_prefix("  ")) {
            (Some(_), _) | (_, Some(_)) if section == Section::Other => {}
            // The further lines of a value have spaces in place of the field's name.
            (Some(field), _) => {
                let name = field.split(['\t', ' ']).next().filter(|name| !name.is_empty());
                if let Some(change) = changes.last_mut() {
                    change.fields.extend(name);
                    change.has_failed |= name == Some("Status") && field.contains("ERROR ->");
                }
            }
            (None, Some(task)) => {
                changes.push(Change { section, task: task.trim(), fields: Vec::new(), has_failed: false })
            }
            // A value in a creation may span lines without any indent, so only a heading ends a section.
            (None, None) => {
                section = match line.trim_end() {
                    "Will create resources:" => Section::Create,
                    "Will modify resources:" => Section::Modify,
                    "Items will be deleted during update:" | "Will delete items:" => Section::Delete,
                    "Items will be deleted only when the --prune flag is specified:" | HAS_CHANGES => {
                        Section::Other
                    }
                    _ => section,
                }
            }
        }
    }
    changes
}

/// Fails unless `report` shows that an apply would do nothing but create missing servers.
pub(super) fn require_only_missing_servers(report: &str) -> Result<(), String> {
    let (changes, has_line) =
        (changes(report), |wanted| report.lines().any(|line| line.trim_end() == wanted));
    let others: Vec<_> =
        changes.iter().filter(|change| !change.is_refill()).map(|change| change.task).collect();
    if !others.is_empty() {
        let more = others.len().saturating_sub(MAX_NAMED);
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        return Err(format!(
            "kOps creates its servers, and would also change {}{more}; review and apply that with `kops update cluster`, \
             or use the kOps that last updated the cluster",
            others[..others.len().min(MAX_NAMED)].join(", ")
        ));
    }
    let has_known_changes = has_line(HAS_CHANGES) && (!changes.is_empty() || report.contains("--prune flag"));
    if has_line(NO_CHANGES) || has_known_changes {
        return Ok(());
    }
    Err("kOps creates its servers, and its dry run printed no report that we can read; pass --refill-command"
        .into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(report: &str) -> Result<(), String> {
        require_only_missing_servers(&format!("{report}\n{HAS_CHANGES}\n"))
    }

    #[test]
    fn missing_servers_and_what_only_prune_deletes_pass() {
        assert_eq!(
            require_only_missing_servers(
                "A newer kOps is out\n  see its notes\n\nNo changes need to be applied\n"
            ),
            Ok(())
        );
        for report in [
            "Will create resources:\n  Instance/nodes-2-a\n  \tFlavor              \tsmall\n\n  Port/port-nodes-2-a\n",
            "Will create resources:\n  ServerGroup/nodes\n  \tCount               \t1\n",
            "Will modify resources:\n  ServerGroup/nodes\n  \tCount               \t 1 -> 2\n",
            "Will modify resources:\n  Instance/a\n  \tStatus              \t ERROR -> ACTIVE\n",
            "Will modify resources:\n  PoolAssociation/a-master\n  \tWeight              \t 0 -> 1\n",
            "Items will be deleted only when the --prune flag is specified:\n  SecurityGroupRule    port=22\n",
        ] {
            assert_eq!(verdict(report), Ok(()), "{report}");
        }
    }

    #[test]
    fn any_other_change_is_named() {
        for (report, task) in [
            (
                "Will modify resources:\n  ManagedFile/nodeupconfig\n  \tContents\n  \t     \t+ Count\n",
                "ManagedFile/nodeupconfig",
            ),
            (
                "Will modify resources:\n  ServerGroup/nodes\n  \tCount  \t1 -> 2\n  \tNeedUpdate\t[a]\n",
                "ServerGroup/nodes",
            ),
            ("Will create resources:\n  Instance/a\n  \tText\tone\ntwo\n\n  Network/a\n", "Network/a"),
            (
                "Will create resources:\n  ServerGroup/a-nodes\n  \tPolicies\t[anti-affinity]\n",
                "ServerGroup/a-nodes",
            ),
            ("Will modify resources:\n  Instance/a\n  \tStatus\t SHUTOFF -> ACTIVE\n", "Instance/a"),
            ("Items will be deleted during update:\n  Instance   nodes-3\n", "Instance   nodes-3"),
        ] {
            assert!(verdict(report).unwrap_err().contains(&format!("would also change {task};")), "{report}");
        }
    }

    #[test]
    fn a_report_that_cannot_be_read_proves_nothing() {
        assert!(require_only_missing_servers("").is_err());
        assert!(verdict("Will replace things:\n  Network/a\n").is_err());
        assert!(require_only_missing_servers("Will create resources:\n  Instance/a\n").is_err());
    }
}

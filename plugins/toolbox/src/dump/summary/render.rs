//! Writes `summary.md`. The findings come first.

use jiff::Timestamp;
use kops_cli::{diagnosis, markdown};

use super::{MAX_SECTION_LINES, Summary};
use crate::{
    bundle::{Item, Status},
    dump::EarlyEnd,
    redact::Redactor,
};

/// `lines` are Markdown. They are `None` if they were not read.
fn section(title: &str, lines: Option<Vec<String>>, limit: usize) -> String {
    let mut text = format!("\n## {title}\n\n");
    match lines.as_deref() {
        None => text += "Not read.\n",
        Some([]) => text += "None.\n",
        Some(lines) => {
            text.extend(lines.iter().take(limit).map(|line| format!("- {line}\n")));
            if lines.len() > limit {
                text += &format!("- and {} more\n", lines.len() - limit);
            }
        }
    }
    text
}

impl Summary {
    pub(in crate::dump) fn render(
        &self,
        cluster: &str,
        items: &[Item],
        early_end: Option<EarlyEnd>,
        redactor: &Redactor,
    ) -> String {
        // Redaction comes first, since an escape could hide a secret from its pattern.
        let plain = |text: &str| markdown::escape(&redactor.text(text));
        let list = |title, lines: Option<&[String]>| {
            section(
                title,
                lines.map(|lines| lines.iter().map(|line| plain(line)).collect()),
                MAX_SECTION_LINES,
            )
        };
        let mut missing: Vec<_> = items.iter().filter(|item| item.status != Status::Ok).collect();
        missing.sort_by_key(|item| (item.status == Status::Skipped, item.path.as_str().matches('/').count()));
        let describe = |item: &&Item| {
            format!(
                "`{}` ({:?}): {}",
                item.path.as_str(),
                item.status,
                plain(item.error.as_deref().unwrap_or_default())
            )
        };
        let ended = early_end.map(|why| format!("The dump ended early, since {why}."));
        let missing = ended.into_iter().chain(missing.iter().map(describe)).collect();
        let kops = self.kops.iter().map(|version| format!("kOps that last updated the cluster: {version}"));
        let versions: Vec<_> = kops.chain(self.versions.iter().flatten().cloned()).collect();
        let findings = self
            .findings
            .as_ref()
            .map(|all| all.iter().map(|(label, text)| format!("**{label}** {}", plain(text))).collect());
        let nodes = self.nodes.as_ref().map(|all| {
            all.iter().map(|(folder, what)| format!("`{}/`: {}", folder.as_str(), plain(what))).collect()
        });
        // No line of it starts with the cluster's text and ends there, so none can close the fence.
        let diagnosis = self.diagnosis.as_ref().map(|it| {
            format!("\n## Why the API is down\n\n```text\n{}```\n", redactor.text(&diagnosis::render(it)))
        });
        [
            format!("# {}\n", plain(cluster)),
            section("Findings", findings, MAX_SECTION_LINES),
            diagnosis.unwrap_or_default(),
            list("Restarting pods", self.restarts.as_deref()),
            list("Recent warnings", self.warnings.as_deref()),
            section("Nodes", nodes, usize::MAX),
            list("Versions", if versions.is_empty() { None } else { Some(&versions) }),
            list("Checks that were skipped", self.skipped.as_deref()),
            section("What is missing", Some(missing), MAX_SECTION_LINES),
            format!(
                "\nDumped at {:.0} by kops-plugins {}. Secrets were redacted by pattern, so look before you share. `index.json` lists every item.\n",
                Timestamp::now(),
                env!("CARGO_PKG_VERSION")
            ),
        ]
        .concat()
    }
}

//! Asks the cloud why a replacement never came.

use kops_model::Role;

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    frontend::Frontend,
};

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    /// Lines to follow the error. For each group that is being rolled, they give its launch failure, and the
    /// end of the console output of its first unhealthy replacement. What cannot be read is left out.
    pub(super) async fn diagnose(&self) -> String {
        let mut lines = String::new();
        let Some(diagnostics) = self.clients.cloud.diagnostics() else { return lines };
        let Some(snapshot) = self.reader.join_last_poll(self.plan, None, self.frontend.wall_clock()) else {
            return lines;
        };
        for group in snapshot.groups.iter().filter(|group| self.state.is_rolling(group.name())) {
            if group.pool.is_some()
                && let Ok(Some(error)) = diagnostics.launch_error(group).await
            {
                lines += &format!("\nThe latest launch in {} failed: {error}", group.name());
            }
            let unhealthy =
                group.attached().find(|it| !self.plan.is_selected(it) && !self.state.is_healthy(&it.id));
            if group.role() != Role::Bastion
                && let Some(instance) = unhealthy
                && let Ok(tail) = diagnostics.console_tail(&instance.id).await
                && !tail.trim().is_empty()
            {
                lines += &format!("\nThe console output of {} ends:", instance.id);
                lines.extend(tail.lines().map(|line| format!("\n  | {line}")));
            }
        }
        lines
    }
}

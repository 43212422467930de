//! Runs the user's hooks. Names reach them through the environment, never in the command's text.

use std::time::Duration;

use kops_model::GroupName;
use kops_roll::report::Replacement;
use tokio::process::Command;

use crate::subprocess::{self, Stdout};

/// What a hook is told through its environment.
pub(crate) struct Occasion<'a> {
    /// The name of the hook's flag.
    pub(crate) hook: &'static str,
    pub(crate) cluster: &'a str,
    pub(crate) group: &'a GroupName,
    /// Absent for the check and the refill, which are about a whole group.
    pub(crate) replacement: Option<&'a Replacement>,
}

impl Occasion<'_> {
    /// What is not known is empty, so that no value is inherited.
    fn variables(&self) -> [(&'static str, &str); 7] {
        let replacement = self.replacement;
        let variables = [
            ("KOPS_HOOK", Some(self.hook)),
            ("KOPS_CLUSTER_NAME", Some(self.cluster)),
            ("KOPS_INSTANCE_GROUP", Some(self.group.as_str())),
            ("KOPS_INSTANCE_ID", replacement.map(|it| it.old.instance.as_str())),
            ("KOPS_NODE_NAME", replacement.and_then(|it| Some(it.old.node.as_ref()?.as_str()))),
            ("KOPS_NEW_INSTANCE_ID", replacement.and_then(|it| Some(it.new_instance.as_ref()?.as_str()))),
            ("KOPS_NEW_NODE_NAME", replacement.and_then(|it| Some(it.new_node.as_ref()?.as_str()))),
        ];
        variables.map(|(name, value)| (name, value.unwrap_or_default()))
    }
}

/// Runs `command` in a shell, with its output on our stderr. If it outlasts `limit` or the future is
/// dropped, it is stopped together with what it started.
pub(crate) async fn run(command: &str, occasion: &Occasion<'_>, limit: Duration) -> Result<(), String> {
    let (program, flag) = if cfg!(windows) { ("cmd", "/C") } else { ("sh", "-c") };
    let mut shell = Command::new(program);
    shell.args([flag, command]).envs(occasion.variables());
    subprocess::run(occasion.hook, shell, limit, Stdout::Log).await.map(drop).map_err(|failure| failure.cause)
}

#[cfg(all(test, unix))]
mod tests {
    use kops_roll::event::Subject;

    use super::*;

    async fn hook(command: &str, limit: Duration) -> Result<(), String> {
        let subject =
            Subject { group: "nodes".into(), instance: "i-1".into(), node: Some("$(false); x".into()) };
        let new = Subject { instance: "i-2".into(), node: None, ..subject.clone() };
        let (group, replacement) = (&subject.group.clone(), &Replacement::new(subject, Some(new)));
        let occasion =
            Occasion { hook: "before-drain", cluster: "a.io", group, replacement: Some(replacement) };
        run(command, &occasion, limit).await
    }

    #[tokio::test]
    async fn names_arrive_in_the_environment_as_they_are() {
        let check = r#"[ "$KOPS_NODE_NAME" = '$(false); x' ] && [ "$KOPS_INSTANCE_GROUP/$KOPS_INSTANCE_ID/$KOPS_NEW_INSTANCE_ID" = nodes/i-1/i-2 ]"#;
        assert_eq!(hook(check, Duration::from_secs(30)).await, Ok(()));
    }

    #[tokio::test]
    async fn a_hook_that_fails_or_hangs_is_an_error() {
        assert_eq!(hook("exit 7", Duration::from_secs(30)).await, Err("exit status: 7".into()));
        assert_eq!(
            hook("sleep 60", Duration::from_millis(50)).await,
            Err("it was still running after 50ms".into())
        );
        assert_eq!(hook("sleep 0.1", Duration::ZERO).await, Ok(()));
    }
}

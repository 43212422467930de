//! Runs exec credential plugins. The `kube` crate would run one three times for each client, on the runtime's
//! thread and with no deadline, so we run it and pass the credentials to `kube`.

use std::{io::IsTerminal, process::Stdio, time::Duration};

use jiff::Timestamp;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Long enough to sign in with a browser.
const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(180);

/// The credentials that a plugin printed.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExecCredentialStatus {
    pub token: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key_data: Option<String>,
    pub expiration_timestamp: Option<Timestamp>,
}

/// Runs the plugin. The error is a message for the user.
pub async fn run(plugin: &ExecConfig) -> Result<ExecCredentialStatus, String> {
    #[derive(Deserialize)]
    struct ExecCredential {
        status: ExecCredentialStatus,
    }

    let program = plugin.command.as_deref().ok_or("the credential plugin has no command")?;
    let interactive =
        plugin.interactive_mode != Some(ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
    let mut info = serde_json::json!({
        "apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": interactive},
    });
    if let Some(cluster) = &plugin.cluster {
        info["spec"]["cluster"] = serde_json::json!(cluster);
    }
    let failed = |what: String| format!("the credential plugin {program} {what}");
    let child = tokio::process::Command::new(program)
        .args(plugin.args.iter().flatten())
        .envs(plugin.env.iter().flatten().filter_map(|entry| entry.get("name").zip(entry.get("value"))))
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| failed(format!("did not start: {error}")))?;
    let timeout = if interactive { INTERACTIVE_TIMEOUT } else { TIMEOUT };
    let output = tokio::time::timeout(timeout, child.wait_with_output())
        .await
        .map_err(|_| failed(format!("did not finish in {timeout:?}")))?
        .map_err(|error| failed(format!("could not be read: {error}")))?;
    if !output.status.success() {
        return Err(failed(format!("failed ({})", output.status)));
    }
    let status = kops_model::yaml::parse::<ExecCredential>(&output.stdout).ok().map(|output| output.status);
    status
        .filter(|status| status.token.is_some() || status.client_certificate_data.is_some())
        .ok_or_else(|| failed("printed no ExecCredential with a token or a certificate".into()))
}

#[cfg(all(test, unix))]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn output_past_a_yaml_limit_gives_no_credentials() {
        let token = async |depth| {
            let output =
                format!("{{status: {{token: t}}, extra: {}{}}}", "[".repeat(depth), "]".repeat(depth));
            let plugin = json!({"command": "echo", "args": [output], "interactiveMode": "Never"});
            run(&serde_json::from_value(plugin).unwrap()).await.map(|status| status.token)
        };
        assert_eq!(token(63).await, Ok(Some("t".into())));
        assert!(token(64).await.unwrap_err().contains("printed no ExecCredential"));
    }
}

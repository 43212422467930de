//! The lab and the applications that the scenarios share.

use std::time::Duration;

use kops_lab::{Budget, Builder, Lab, Timing, real_nodes::APP_IMAGE};
use serde_json::{Value, json};

pub const CONTROL_PLANE: &str = "control-plane-us-east-1a";

/// One control-plane node. A silent Node is noticed after 20 s, where Kubernetes' default is 50 s.
pub fn real_lab() -> Builder {
    Lab::builder().real_nodes().timing(Timing { node_grace: Duration::from_secs(20), ..Timing::default() })
}

/// Runs a shell script as a Deployment with a budget of one pod, and waits until it is ready. The script
/// sees its node's `/etc/lab` and `/var/log`.
pub fn deploy_script(lab: &Lab, name: &str, replicas: usize, script: &str, edit: impl FnOnce(&mut Value)) {
    lab.deploy_with(name, replicas, Budget::MaxUnavailable(1), |pod| {
        let folders = [("settings", "/etc/lab"), ("logs", "/var/log")];
        pod["spec"]["volumes"] =
            json!(folders.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}})));
        pod["spec"]["containers"] = json!([{
            "name": name, "image": APP_IMAGE, "command": ["sh", "-c", script],
            "volumeMounts": folders.map(|(name, path)| json!({"name": name, "mountPath": path})),
        }]);
        edit(&mut pod["spec"]);
    });
    lab.wait_for_deployment(name);
}

/// Runs the HTTP server `web` behind a Service. It stops at once on SIGTERM, which comes after a `preStop`
/// delay of 5 s.
pub fn deploy_web(lab: &Lab, replicas: usize) {
    let serve = "mkdir /www; hostname >/www/index.html; trap exit TERM; httpd -f -p 8080 -h /www & wait";
    deploy_script(lab, "web", replicas, serve, |pod| {
        let container = &mut pod["containers"][0];
        container["readinessProbe"] =
            json!({"httpGet": {"port": 8080}, "periodSeconds": 2, "timeoutSeconds": 5});
        container["lifecycle"] = json!({"preStop": {"sleep": {"seconds": 5}}});
    });
    lab.apply(json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
        "spec": {"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]},
    }));
}

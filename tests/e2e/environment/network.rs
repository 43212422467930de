//! Proxies, certificate bundles and credential plugins.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use jiff::{SignedDuration, Timestamp};
use kops_lab::Lab;
use serde_json::{Value, json};

use super::set_ready;
use crate::{
    access::{Environment, account::Account, kubernetes::kubeconfig},
    labs::small_frozen_lab,
    plugin::{Launch, kubectl},
};

/// The system resolves this to loopback. The plugins do not recognise it as loopback, and so use the proxy.
const REMOTE: &str = "127.1";

/// An HTTP proxy that tunnels to the lab's front for one host, and refuses any other.
struct Proxy {
    url: String,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    fn start(lab: &Lab, host: &str) -> Self {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), lab.front().port());
        let proxy = Self { url: format!("http://{}", listener.local_addr().unwrap()), heads: Arc::default() };
        let (heads, allowed) = (proxy.heads.clone(), format!("CONNECT {host}:{port} "));
        let serve = move |mut client: TcpStream| {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
            if !head.starts_with(&allowed) {
                return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
            }
            heads.lock().unwrap().push(head);
            let front = TcpStream::connect(("127.0.0.1", port))?;
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            for (mut from, mut to) in [(client.try_clone()?, front.try_clone()?), (front, client)] {
                thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            }
            Ok(())
        };
        thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = serve(client)));
        proxy
    }

    /// The requests for the tunnels since this was last asked.
    fn take(&self) -> String {
        std::mem::take(&mut *self.heads.lock().unwrap()).join("\n")
    }
}

#[test]
fn the_api_is_reached_through_a_proxy() {
    let lab = &small_frozen_lab();
    let (proxy, refusing) = (Proxy::start(lab, REMOTE), Proxy::start(lab, "other.test"));
    let validate = |proxy_url: &str| {
        let config = kubeconfig(lab, |config| {
            let cluster = &mut config["clusters"][0]["cluster"];
            cluster["server"] = json!(format!("https://{REMOTE}:{}", lab.front().port()));
            cluster["tls-server-name"] = json!("localhost");
            cluster["proxy-url"] = json!(proxy_url);
        });
        kubectl(lab, "kops-validate --use-kubeconfig").with("KUBECONFIG", config)
    };
    for (variable, url) in [("HTTPS_PROXY", &*proxy.url), ("https_proxy", &proxy.url["http://".len()..])] {
        validate("").with(variable, url).run().exits(0);
        assert_ne!(proxy.take(), "");
    }
    let run = validate("").with("HTTPS_PROXY", &refusing.url).run().exits(2);
    assert!(run.stderr.contains("proxy") || run.stderr.contains("tunnel"), "{}", run.stderr);
    validate("")
        .with("HTTPS_PROXY", &refusing.url)
        .with("NO_PROXY", format!("a.test, {REMOTE}"))
        .run()
        .exits(0);
    kubectl(lab, "kops-validate --use-kubeconfig").with("HTTPS_PROXY", &refusing.url).run().exits(0);

    let mut own = validate(&proxy.url.replace("://", "://me:hunter2@")).with("HTTPS_PROXY", &refusing.url);
    own.arg("-v1");
    assert!(!own.run().exits(0).says("through the proxy").stderr.contains("hunter2"));
    assert!(proxy.take().contains("Basic bWU6aHVudGVyMg=="));
}

/// The front cannot answer S3 calls, but a request in its log proves that the TLS handshake succeeded.
#[test]
fn aws_is_reached_through_a_proxy_and_trusted_by_a_bundle() {
    let lab = &small_frozen_lab();
    let host = format!("api.internal.{}", Lab::CLUSTER);
    let (proxy, bundle) = (Proxy::start(lab, &host), lab.home().join("bundle.pem"));
    fs::write(&bundle, lab.ca_certificate()).unwrap();
    let preview = || {
        kubectl(lab, "kops-rolling-update --cloudonly --state s3://behind-tls")
            .with("S3_ENDPOINT", format!("https://{host}:{}", lab.front().port()))
            .with("S3_ACCESS_KEY_ID", "LOCAL")
            .with("S3_SECRET_ACCESS_KEY", "dummy")
            .with("HTTPS_PROXY", &proxy.url)
    };
    let arrived = || lab.front().requests().iter().any(|request| request.path.starts_with("/behind-tls"));
    preview().run().exits(2).says("certificate");
    assert!(!arrived());
    preview().with("AWS_CA_BUNDLE", &bundle).run().exits(2);
    assert!(arrived());
}

#[test]
fn a_bundle_that_cannot_be_used_is_named_with_the_cause() {
    let account = Account::new();
    let empty = account.write("empty.pem", "");
    for (path, cause) in [(empty.with_extension("absent"), "No such file"), (empty, "no PEM certificate")] {
        let run = account.preview("").with("AWS_CA_BUNDLE", &path).run().exits(2);
        run.says(&format!("AWS_CA_BUNDLE {}", path.display())).says(cause);
    }
}

#[test]
fn a_token_that_expires_while_waiting_is_renewed() {
    let lab = &small_frozen_lab();
    lab.apply(json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": "all"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "Group", "name": "system:serviceaccounts:default"}],
    }));
    let version = "client.authentication.k8s.io/v1";
    let grant = |account: &str, expires: Option<Timestamp>| {
        let config = fs::read(lab.service_account_kubeconfig("default", account)).unwrap();
        let token = &serde_yaml::from_slice::<Value>(&config).unwrap()["users"][0]["user"]["token"];
        let status = json!({"token": token, "expirationTimestamp": expires});
        let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
        fs::write(lab.home().join("next"), credential.to_string()).unwrap();
        fs::rename(lab.home().join("next"), lab.home().join("credential")).unwrap();
    };
    let script = "echo >> ~/runs; cat ~/credential";
    let exec =
        json!({"apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never"});
    let config = kubeconfig(lab, |config| config["users"][0]["user"] = json!({"exec": exec}));
    let wait_for_node_lists = |account: &str, count: usize| {
        lab.wait_until(&format!("{account} has listed the Nodes {count} times"), Lab::TIMEOUT, || {
            let own = lab.front().requests().into_iter().filter(|it| it.user.ends_with(account));
            own.filter(|it| it.status == 200 && it.path.starts_with("/api/v1/nodes")).count() >= count
        });
        fs::read(lab.home().join("runs")).unwrap().len()
    };

    set_ready(lab, "False", "starting");
    grant("first", Some(Timestamp::now() + SignedDuration::from_secs(6)));
    let run = kubectl(lab, "kops-validate --use-kubeconfig --wait 4m --interval 200ms");
    let run = run.with("KUBECONFIG", config).start();
    wait_for_node_lists("first", 1);
    grant("second", None);
    assert_eq!(
        wait_for_node_lists("second", 1),
        wait_for_node_lists("second", 4),
        "a token is kept while it lasts"
    );
    // The second token has no expiry time, so the plugin learns only from a 401 that it needs another.
    grant("third", None);
    lab.delete("/api/v1/namespaces/default/serviceaccounts/second");
    wait_for_node_lists("third", 1);
    assert!(lab.front().requests().iter().any(|it| it.user.ends_with("second") && it.status == 401));
    set_ready(lab, "True", "ready");
    run.wait().exits(0);
}

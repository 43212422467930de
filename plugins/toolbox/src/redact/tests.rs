use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::*;

const MARK: &str = "zq7Marker0Zq7Marker0";

fn redactor() -> Redactor {
    Redactor::new(vec![Regex::new(r"^employee \d+$").unwrap()])
}

/// The markers are put together here, so that no scanner takes this file for a leak.
fn secret_lines() -> Vec<String> {
    let pem = |edge| format!("-----{edge} RSA PRIVATE {}-----", "KEY");
    vec![
        format!("level=info password={MARK} user=a"),
        format!("AWS_SECRET_ACCESS_KEY: {MARK}"),
        format!(r#"{{"api_key":"two words {MARK}","n":1}}"#),
        format!(r#"msg="{{\"clientSecret\":\"a {MARK}\"}}""#),
        format!("exec tool --db-password {MARK} --verbose"),
        format!("Authorization: Basic {MARK}"),
        format!("curl -H 'authorization: Bearer {MARK}'"),
        format!("dial postgres://app:p@{MARK}@db:5432/x"),
        format!("POST https://hooks.slack.com/services/T0/B0/{MARK}"),
        format!("got eyJhbGciOiJSUzI1.eyJpc3MiOiJr.{MARK}"),
        format!("&Container{{Env:[]EnvVar{{EnvVar{{Name:STRIPE_KEY,Value:{MARK},ValueFrom:nil"),
        format!(
            "Jan 1 host app[1]: {}\nJan 1 host app[1]: {MARK}\nJan 1 host app[1]: {}",
            pem("BEGIN"),
            pem("END")
        ),
        format!(r#""{}\n{MARK}\n{}""#, pem("BEGIN"), pem("END")),
        format!("data {}{MARK}", BASE64_STANDARD.encode(pem("BEGIN") + "\nMIIEabc")),
        format!(
            "{}\n{MARK}{MARK}\nanother writer gets a word in between\n{MARK}{MARK}\n{}",
            pem("BEGIN"),
            pem("END")
        ),
        format!(
            "[plugins.cri.registry.configs.\"r.io\".auth]\n  auth = \"{MARK}\"\n  identitytoken = '{MARK}'"
        ),
        format!("  authorization = \"Basic {MARK}\""),
        format!("    client-key-data: {MARK}"),
        format!("+ export STRIPE_KEY={MARK} SECRET_SAUCE='a {MARK}'"),
        format!("password = correct horse {MARK}"),
        format!("  password: correct horse {MARK}"),
        format!("x password=it's{MARK} y password: 'it''s {MARK}' z :password => \"{MARK}\""),
        format!("run --password 'two {MARK}'"),
        format!("token: |-\n  {MARK}\n\n  {MARK}"),
        format!("password = \"\"\"\n{MARK}\n{MARK}\"\"\""),
        format!("- name: DB_PASSWORD\n  value: |\n    {MARK}"),
        format!("  \"name\": \"API_TOKEN\",\n  \"value\": \"{MARK}\""),
        format!("bad credentials: token: {MARK} in auth: password='a {MARK}'"),
        format!("env TOKEN_FILE=/token,DB_PASSWORD={MARK}"),
        format!("requirepass {MARK}"),
        format!("<password>{MARK}</password>"),
        format!("+ curl -s -u admin:{MARK} https://a.io"),
        format!("amqp://app:a/{MARK}@mq app:{MARK}@tcp(db:3306)/x"),
        format!(r#"{{"kind":"Secret","data":{{"a":"{MARK}"}}}}"#),
        format!(r#"{{"data":{{"a":"{MARK}"}},"kind":"Secret"}}"#),
        format!("secrets:\n  stripe: {MARK}\n  database:\n    main: \"{MARK}\""),
        format!("clone https://{MARK}@git.example/r.git and https://{MARK}:x-oauth-basic@git.example/r.git"),
        format!("proxy_set_header X-Api-Key {MARK};"),
        format!("CREATE ROLE a WITH PASSWORD '{MARK}';"),
        format!("get(url, auth=(\"a\", \"{MARK}\"))"),
        format!(r"login(password=\'a {MARK}\', token=\'\') /password:{MARK}"),
        format!("db_password_prod: {MARK}"),
        format!("curl -H 'Authorization: GenieKey {MARK}'"),
        format!("config: {{User:a Password:{MARK} Token:{MARK}}}"),
        format!("release H4sIAAAAAAAA{MARK}"),
    ]
}

#[test]
fn no_secret_survives_wherever_a_read_splits_it() {
    let redactor = redactor();
    for line in secret_lines() {
        // A secret that looks like a word is found by its name or its place alone.
        let plain = redactor.text(&line.replace(MARK, "marker-marker-marker"));
        assert!(
            !plain.contains("marker")
                || line.contains("-----")
                || line.contains("H4s")
                || line.starts_with("data"),
            "{plain}"
        );
        let text = format!("before\n{line}\nthe next line is an ordinary one and stays\n");
        let whole = redactor.text(&text);
        assert!(
            !whole.contains("Marker") && whole.starts_with("before\n") && whole.ends_with("and stays\n"),
            "{whole}"
        );
        for at in 0..text.len() {
            let mut lines = redactor.lines();
            let pieces =
                [lines.feed(&text.as_bytes()[..at]), lines.feed(&text.as_bytes()[at..]), lines.finish()];
            assert_eq!(String::from_utf8(pieces.concat()).unwrap(), whole);
        }
    }
}

#[test]
fn no_mix_of_names_quotes_and_brackets_panics() {
    let pieces = r#"password token key secrets name value Bearer <value> </name> :// @ = : => \ ' " """ ( ) [ ] { } ${ {{ , - | > é a 1 #"#;
    let pieces: Vec<_> = pieces.split(' ').chain([" ", " ", "\n", "\n  "]).collect();
    let (redactor, mut random) = (redactor(), fastrand::Rng::with_seed(1));
    for _ in 0..3000 {
        let text: String = (0..12).map(|_| pieces[random.usize(..pieces.len())]).collect();
        assert_eq!(redactor.text(&text).matches('\n').count(), text.matches('\n').count(), "{text:?}");
    }
}

#[test]
fn ordinary_text_stays() {
    let text = "secretName: web-tls\n--token-file=/run/token\nautomountServiceAccountToken: false\nimage: a/b:1@sha256:00\n";
    let near_misses = "image: external-secrets:v0.9.13\nurl: http://auth:8080\nanonymous token: unexpected status\n\
                       imageID: docker-pullable://nginx@sha256:00\n";
    for text in [text, near_misses] {
        assert_eq!(redactor().text(text), text);
    }
    assert_eq!(redactor().text("a\nemployee 7\n"), "a\nREDACTED\n");
}

#[test]
fn an_overlong_line_is_cut_without_leaving_half_a_secret() {
    let redactor = redactor();
    let mut lines = redactor.lines();
    let out = [
        lines.feed(format!("{} AKIA0123", "x".repeat(MAX_LINE_BYTES)).as_bytes()),
        lines.feed(b"456789ABCDEF\nnext\n"),
    ]
    .concat();
    assert!(out.ends_with(b"x [line cut]\nnext\n"));
}

fn redacted(mut object: Value) -> Value {
    redactor().object(&mut object);
    let text = object.to_string();
    assert!(!text.contains("Marker") && !text.contains(&BASE64_STANDARD.encode(MARK)), "{text}");
    object
}

#[test]
fn a_secret_keeps_its_name_and_keys_only() {
    let data = json!({"config": BASE64_STANDARD.encode(MARK)});
    let annotations = json!({"last-applied": json!({"stringData": {"a": "older Marker"}}).to_string(), "copy": MARK, "team": "web"});
    let secret = redacted(
        json!({"kind": "Secret", "metadata": {"name": "db", "annotations": annotations}, "data": data}),
    );
    assert_eq!(secret["data"], json!({"config": HIDDEN}));
    assert_eq!(
        (&secret["metadata"]["name"], &secret["metadata"]["annotations"]["team"]),
        (&json!("db"), &json!("web"))
    );
}

#[test]
fn credentials_in_workloads_and_specs_are_hidden() {
    let container = json!({
        "env": [{"name": "WEBHOOK_URL", "value": MARK}, {"name": "SECRET_SAUCE", "value": MARK}, {"name": "MODE", "value": "fast"}],
        "args": ["--password", MARK, format!("--token={MARK}"), format!("--passphrase=two {MARK}"), "--level", "3"],
    });
    let pod = redacted(
        json!({"metadata": {"annotations": {"applied": container.to_string()}}, "container": container}),
    );
    assert_eq!(
        (&pod["container"]["env"][2]["value"], &pod["container"]["args"][5]),
        (&json!("fast"), &json!("3"))
    );
    redacted(json!({
        "additionalUserData": [{"name": "a.sh", "content": MARK}],
        "nodeTerminationHandler": {"webhookURL": MARK},
        "Tags": [{"Key": "db-password", "Value": MARK}],
        "userData": MARK,
        "attributes": [{"key": "db.password", "value": {"stringValue": "a Marker"}}],
        "binaryData": {"a": BASE64_STANDARD.encode(MARK)},
    }));
}

#[test]
fn an_overlong_line_is_cut_at_the_same_place_however_it_arrives() {
    let (redactor, text) = (redactor(), format!("a\n{}\nb\n", "x ".repeat(MAX_LINE_BYTES)));
    let [small, large] = [4099, text.len()].map(|size| {
        let mut lines = redactor.lines();
        text.as_bytes().chunks(size).flat_map(|piece| lines.feed(piece)).collect::<Vec<_>>()
    });
    assert!(small == large && small.len() < MAX_LINE_BYTES);
}

#[test]
fn base64_is_judged_by_what_it_holds() {
    let (redactor, certificate) =
        (redactor(), "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n");
    let public = BASE64_STANDARD.encode(certificate);
    assert_eq!(redactor.text(&public), public);
    for private in
        [format!("{certificate}{}", secret_lines()[11]), format!("users:\n- user:\n    token: {MARK}")]
    {
        assert_eq!(redactor.text(&BASE64_STANDARD.encode(private)), HIDDEN);
    }
}

#[test]
fn documents_within_strings_and_values_within_structures_are_hidden() {
    let object = redacted(json!({
        "data": {
            "manifest.yaml": format!("a: 1\n---\ndata:\n  config: {MARK}\nkind: Secret\n"),
            "values.yaml": format!("env:\n- value: {MARK}\n  name: DB_PASS\ntokens:\n- {MARK}\n"),
            "app.yaml": format!("# kept\ndb:\n  password: {MARK}\n  host: db\n"),
            "app.ini": format!("[db]\npass = a {MARK}\n"),
            "config.json": format!(" {{\"auths\": {{\"r.io\": {{\"auth\": \"{MARK}\"}}}}}}"),
            "password.txt": MARK,
            "server.key": MARK,
        },
        "httpHeaders": [{"name": "Authorization", "value": MARK}],
        "spec": {"apiKeys": [MARK], "password": {"value": MARK}, "dbPass": MARK, "env": [format!("MY_KEY=a\n{MARK}")]},
    }));
    assert_eq!(object["data"]["app.yaml"], "# kept\ndb:\n  password: REDACTED\n  host: db\n");
    redacted(
        json!({"kind": "Secret", "metadata": {"labels": {"copy": "Marker"}}, "stringData": {"a": "Marker"}}),
    );
}

/// What is left of `text` as a ConfigMap's value.
fn redacted_value(text: &str) -> Value {
    redacted(json!({"kind": "ConfigMap", "data": {"a": text}}))["data"]["a"].take()
}

#[test]
fn a_string_past_a_yaml_limit_is_hidden_whole() {
    // Only its structure shows that this value is a secret.
    let secret = format!("data:\n  config: {MARK}\nkind: Secret\n");
    let aliases: String =
        (0..9).map(|n| format!("- &a{} [{}]\n", n + 1, format!("*a{n},").repeat(9))).collect();
    let (open, close) = ("[".repeat(60_000), "]".repeat(60_000));
    let texts = [
        format!("{secret}deep: {open}{close}"),
        format!("{secret}deep: {}{close}", "[\"]\",".repeat(60_000)),
        format!("{secret}wide:\n- &a0 x\n{aliases}"),
        format!("{open}{}{close}", json!({"data": {"config": MARK}, "kind": "Secret"})),
    ];
    for text in texts {
        assert_eq!(redacted_value(&text), HIDDEN);
    }
}

#[test]
fn a_string_of_2000_yaml_documents_loses_only_its_secrets() {
    let cluster =
        format!("kind: Cluster\nspec:\n  fileAssets:\n  - content: {MARK}\n  tokens:\n  - {MARK}\n---\n");
    let text = redacted_value(&cluster.repeat(2000));
    assert_eq!(text.as_str().unwrap().matches("kind: Cluster").count(), 2000);
}

#[test]
fn a_string_that_is_not_yaml_is_redacted_as_text() {
    let script = format!("usage:\n\tlogin: a: b\n{}password={MARK}\n", "echo\n".repeat(5000));
    assert_eq!(redacted_value(&script), script.replace(MARK, HIDDEN));
}

#[test]
fn what_only_points_to_a_secret_stays() {
    let mut object = json!({
        "volumes": [{"name": "token", "secret": {"secretName": "web-token", "items": [{"key": "password", "path": "p"}]}}],
        "imagePullSecrets": [{"name": "pull-secret"}],
        "env": [
            {"name": "DB_PASSWORD", "valueFrom": {"configMapKeyRef": {"name": "db", "key": "password"}}},
            {"name": "AWS_WEB_IDENTITY_TOKEN_FILE", "value": "/token"},
            {"name": "GOOGLE_APPLICATION_CREDENTIALS", "value": "/etc/gcp/key.json"},
        ],
        "args": ["--anonymous-auth=false", "--client-key=/srv/a.key", "--mode=token", "serve"],
        "tolerations": [{"key": "team/auth", "operator": "Equal", "value": "yes"}],
        "rules": [{"resources": ["secrets", "serviceaccounts/token", "pods"], "verbs": ["get"]}],
        "openAPIV3Schema": {"properties": {"userData": {"type": "string"}, "password": {"type": "string"}}},
        "containerID": format!("containerd://{}", "0123456789abcdef".repeat(4)),
    });
    object["applied"] = object.to_string().into();
    assert_eq!(redacted(object.clone()), object);
}

//! Runs the redactor over the configuration files in `testdata/redaction`.

use std::{fs, path::Path};

use serde_json::{Value, json};

use super::Redactor;

const PLACEHOLDER: &str = "<<SECRET>>";
const MARKER: &str = "zq7Marker0Zq7Marker0";

/// Harmless samples that lose a value, because it cannot be told from a credential.
const HIDDEN_THOUGH_HARMLESS: [&str; 11] = [
    "external-secrets/externalsecret.yaml",
    "flink/security.yaml",
    "keycloak/messages_en.properties",
    "keycloak/realm-customers.json",
    "keycloak/realm-policy.json",
    "mysql/schema.sql",
    "postgresql/schema.sql",
    "redis/readiness.sh",
    "spark/references.conf",
    "strimzi/authentication.yaml",
    "vector/scrub.yaml",
];

/// The name and the text of each sample in a folder.
fn samples(folder: &str) -> Vec<(String, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/redaction").join(folder);
    let files = fs::read_dir(folder).unwrap().map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap());
    let all = format!("\n{}", files.collect::<String>());
    let split =
        |sample: &str| sample.split_once('\n').map(|(name, text)| (name.to_owned(), format!("{text}\n")));
    let mut samples: Vec<_> = all.split("\n=== ").skip(1).filter_map(split).collect();
    samples.sort();
    assert!(samples.len() >= 50);
    samples
}

/// A ConfigMap that holds the sample, and for YAML a resource with the sample as its Helm values.
fn objects(name: &str, text: &str) -> Vec<Value> {
    let mut objects = vec![json!({"kind": "ConfigMap", "data": {"file": text}})];
    if name.ends_with(".yaml") || name.ends_with(".yml") {
        let values: Vec<Value> = kops_model::yaml::documents(text.as_bytes()).unwrap();
        objects.push(json!({"kind": "HelmRelease", "spec": {"values": values}}));
    }
    objects
}

/// The names of the samples in `folder` for which `fails` holds of an object and its redacted form.
fn failing(folder: &str, fails: impl Fn(&Value, &Value) -> bool) -> Vec<String> {
    let (redactor, samples) = (Redactor::new(Vec::new()), samples(folder));
    let mut names = Vec::new();
    for (name, text) in &samples {
        for object in objects(name, &text.replace(PLACEHOLDER, MARKER)) {
            let mut redacted = object.clone();
            redactor.object(&mut redacted);
            if fails(&object, &redacted) {
                eprintln!("{name}: {redacted}");
                names.push(name.clone());
            }
        }
    }
    names.dedup();
    eprintln!("{folder}: {} of {} pass", samples.len() - names.len(), samples.len());
    names
}

#[test]
fn no_credential_survives() {
    let leaks = |before: &Value, after: &Value| {
        !before.to_string().contains(MARKER) || after.to_string().contains("Marker")
    };
    assert_eq!(failing("secrets", leaks), [""; 0]);
}

#[test]
fn harmless_files_stay_as_they_are() {
    assert_eq!(failing("harmless", |before, after| before != after), HIDDEN_THOUGH_HARMLESS);
}

//! Finds one Cluster and its InstanceGroups in YAML files, which come from `-f` or from the state store.

use std::collections::{BTreeMap, BTreeSet};

use kops_cli::{Error, Exit};
use kops_model::{spec::ClusterSpec, yaml};
use serde::Deserialize;
use serde_json::Value;

/// The Cluster and InstanceGroup objects of one cluster, with all their fields.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Documents {
    pub(crate) cluster: Value,
    /// Sorted by name.
    pub(crate) groups: Vec<Value>,
}

/// A file's name and content.
pub(crate) type Source = (String, Vec<u8>);

fn refuse(message: String) -> Error {
    Error::new(Exit::Unknown, message)
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// The objects in a document: itself, or the items of a list.
fn flatten(document: Value) -> Vec<Value> {
    match document {
        Value::Array(items) => items.into_iter().flat_map(flatten).collect(),
        mut list if list["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) => {
            flatten(list["items"].take())
        }
        object => vec![object],
    }
}

/// Whether `object` is a kOps object of this kind. Other tools, such as Cluster API, have a Cluster kind too.
/// A missing `apiVersion` or a kind in the wrong case still matches, so that [`check_shape`] reports it.
fn is_kops(object: &Value, kind: &str) -> bool {
    if !object["kind"].as_str().is_some_and(|written| written.eq_ignore_ascii_case(kind)) {
        return false;
    }
    let Some(api_version) = object["apiVersion"].as_str() else { return true };
    matches!(api_version.split('/').next(), Some("kops" | "kops.k8s.io"))
}

fn is_encrypted(document: &Value) -> bool {
    document["sops"]["mac"].is_string()
}

/// What a document is, if it is neither empty nor a kOps Cluster or InstanceGroup.
fn describe_other(document: &Value) -> Option<String> {
    let what = match (document, document["kind"].as_str()) {
        (Value::Null, _) => return None,
        _ if is_encrypted(document) => "a file that is encrypted with SOPS",
        (_, Some("Config")) => "a kubeconfig",
        (_, Some("Cluster")) => "a Cluster of another tool",
        (_, Some(kind)) => return Some(format!("the kind {:?}", kind.chars().take(64).collect::<String>())),
        (Value::String(text), _) if text.starts_with("version https://git-lfs") => "a Git LFS pointer",
        (Value::String(text), _) if text.split_whitespace().any(|word| word == "NAME") => "a table",
        (Value::Object(_), None) => "YAML without a kind",
        _ => "plain text",
    };
    Some(what.to_owned())
}

/// The documents of a file. Fails if a field of a Cluster has the wrong type.
fn read_documents(bytes: &[u8]) -> Result<Vec<Value>, yaml::YamlError> {
    #[derive(Deserialize)]
    struct TypedCluster {
        #[serde(rename = "spec")]
        _spec: Option<ClusterSpec>,
    }
    let input = yaml::Input::new(bytes)?;
    let documents = input.documents()?;
    // Only a typed reading can give the line of a field of the wrong type.
    let clusters: Vec<_> = (0..documents.len()).filter(|at| is_kops(&documents[*at], "Cluster")).collect();
    input.parse_at::<TypedCluster>(&clusters)?;
    Ok(documents)
}

/// Fails unless the rules can read `object`. They know the fields by their names in v1alpha2 and before.
fn check_shape(object: &Value) -> Result<(), String> {
    let what = format!("{} {:?}", object["kind"].as_str().unwrap_or_default(), name_of(object));
    if object["kind"] != "Cluster" && object["kind"] != "InstanceGroup" {
        return Err(format!("the kind of {what} must be spelled Cluster or InstanceGroup"));
    }
    if is_encrypted(object) {
        return Err(format!("{what} is encrypted with SOPS; decrypt it first"));
    }
    let version = object["apiVersion"].as_str().unwrap_or("unset");
    if !version.ends_with("/v1alpha2") && !version.ends_with("/v1alpha1") {
        return Err(format!("the apiVersion of {what} is {version}, not kops.k8s.io/v1alpha2"));
    }
    if !object["metadata"].is_object() && !object["metadata"].is_null() {
        return Err(format!("the metadata of {what} is not a mapping"));
    }
    if !object["spec"].is_object() {
        return Err(format!("the spec of {what} is not a mapping"));
    }
    Ok(())
}

/// Tells objects of one kind apart. The groups of different clusters often have the same name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ObjectKey {
    name: String,
    /// The label `kops.k8s.io/cluster`.
    cluster: Option<String>,
}

/// The kOps objects in all the input, which may describe several clusters.
#[derive(Default)]
struct Objects {
    clusters: BTreeMap<ObjectKey, Value>,
    groups: BTreeMap<ObjectKey, Value>,
    /// What else the input holds, for the message when it has no Cluster.
    others: BTreeSet<String>,
}

impl Objects {
    fn add_file(&mut self, bytes: &[u8]) -> Result<(), String> {
        let documents = read_documents(bytes).map_err(|error| error.to_string())?;
        documents.into_iter().flat_map(flatten).try_for_each(|object| self.add(object))
    }

    /// An object of another kind is ignored, and so is an exact repeat.
    fn add(&mut self, object: Value) -> Result<(), String> {
        let same_kind = if is_kops(&object, "Cluster") {
            &mut self.clusters
        } else if is_kops(&object, "InstanceGroup") {
            &mut self.groups
        } else {
            self.others.extend(describe_other(&object));
            return Ok(());
        };
        check_shape(&object)?;
        let cluster = object["metadata"]["labels"]["kops.k8s.io/cluster"].as_str().map(str::to_owned);
        let key = ObjectKey { name: name_of(&object).to_owned(), cluster };
        if same_kind.get(&key).is_some_and(|earlier| *earlier != object) {
            return Err(format!("{} {:?} is given twice, with different content", object["kind"], key.name));
        }
        same_kind.insert(key, object);
        Ok(())
    }

    fn why_no_cluster(&self) -> String {
        const MOST_LISTED: usize = 5;
        let groups = (!self.groups.is_empty()).then_some("instance groups");
        let held: Vec<_> = groups.into_iter().chain(self.others.iter().map(String::as_str)).collect();
        let problem = match held.len() {
            0 => "the input is empty".to_owned(),
            1..=MOST_LISTED => format!("the input has no kOps Cluster, only {}", held.join(" and ")),
            _ => "the input has no kOps Cluster".to_owned(),
        };
        format!("{problem}; pass the output of `kops get -o yaml`")
    }

    /// The cluster called `wanted`, or else the only one, with its groups.
    fn select(mut self, wanted: Option<&str>) -> Result<Documents, String> {
        let names: Vec<_> = self.clusters.keys().map(|key| key.name.clone()).collect();
        if names.is_empty() {
            return Err(self.why_no_cluster());
        }
        if let Some(wanted) = wanted {
            // A Cluster in the state store may have no name, since its path gives the name.
            self.clusters.retain(|key, _| key.name.is_empty() || key.name == wanted);
        }
        let Ok([mut cluster]) = <[Value; 1]>::try_from(Vec::from_iter(self.clusters.into_values())) else {
            let names = names.join(", ");
            return Err(match wanted {
                Some(wanted) => format!("the input has no Cluster {wanted:?}, only {names}"),
                None => format!("the input has several clusters; name one of {names}"),
            });
        };
        if let Some(wanted) = wanted {
            cluster["metadata"]["name"] = wanted.into();
        }
        if names.len() > 1 {
            self.groups.retain(|key, _| key.cluster.as_deref().is_none_or(|name| name == name_of(&cluster)));
        }
        Ok(Documents { cluster, groups: self.groups.into_values().collect() })
    }
}

impl Documents {
    /// The `spec` of the Cluster, and then of each group.
    pub(crate) fn specs(&self) -> Vec<Value> {
        [&self.cluster].into_iter().chain(&self.groups).map(|object| object["spec"].clone()).collect()
    }

    /// Picks out the cluster called `wanted`, or the only one. Objects of other kinds are ignored.
    pub(crate) fn parse(sources: &[Source], wanted: Option<&str>) -> Result<Self, Error> {
        let mut objects = Objects::default();
        for (file, bytes) in sources {
            objects.add_file(bytes).map_err(|cause| refuse(format!("could not read {file}: {cause}")))?;
        }
        objects.select(wanted).map_err(refuse)
    }

    pub(crate) fn name(&self) -> &str {
        name_of(&self.cluster)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CLUSTER: &str = "apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\nmetadata: {name: a.io}\nspec:\n  kubernetesVersion: \"1.30\"\n";
    const GROUP: &str = "apiVersion: kops.k8s.io/v1alpha2\nkind: InstanceGroup\nmetadata: {name: nodes}\nspec: {role: Node}\n";

    fn parse(bytes: impl Into<Vec<u8>>) -> Result<Documents, String> {
        Documents::parse(&[("c.yaml".into(), bytes.into())], None).map_err(|error| error.message)
    }

    #[test]
    fn files_as_people_save_them_read_like_the_clean_one() {
        let text = format!("{CLUSTER}---\n{GROUP}");
        let clean = parse(text.clone()).unwrap();
        assert_eq!(clean.groups.len(), 1);
        let items = json!([clean.cluster, clean.groups[0]]);
        let other = "apiVersion: cluster.x-k8s.io/v1beta1\nkind: Cluster\nmetadata: {name: b}\n---\nkind: SSHCredential\n";
        let variants: [Vec<u8>; 10] = [
            text.replace('\n', "\r\n").into(),
            format!("\u{feff}{text}").into(),
            format!("\u{feff}{}", text.replace('\n', "\r\n"))
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect(),
            text.replace("\"1.30\"", "1.30 # pinned").into(),
            text.replace("{role: Node}", "{<<: &shared {role: Node}}").into(),
            format!("---\n# note\n---\n{text}---\n").into(),
            format!("{other}---\n{GROUP}---\n{CLUSTER}").into(),
            items.to_string().into(),
            format!("{items:#}").replace("  ", "\t").into(),
            json!({"kind": "List", "items": items}).to_string().into(),
        ];
        for bytes in variants {
            assert_eq!(parse(bytes.clone()), Ok(clean.clone()), "{}", String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn a_broken_file_gets_its_name_line_and_cause() {
        for broken in ["  api: [unclosed\n", "  subnets: none\n", "\tapi: {}\n"] {
            let message = parse(format!("{GROUP}---\n{CLUSTER}{broken}")).unwrap_err();
            assert!(message.contains("c.yaml") && message.contains("line 11"), "{message}");
        }
    }

    #[test]
    fn a_file_that_is_not_yet_a_spec_is_told_what_it_is() {
        let sops = "sops: {mac: 'ENC[AES256_GCM,data:x]'}\n";
        for (text, what) in [
            (CLUSTER.replace("  kub", "\tkub"), "line 5 is indented with a tab"),
            (CLUSTER.replace("Version: \"", "Version:\u{a0}\""), "line 5 has a no-break space"),
            (format!("```yaml\n{CLUSTER}```\n"), "line 1 is a Markdown fence"),
            (CLUSTER.replace("\"1.30\"", "{{ .version }}"), "line 5 is part of a template"),
            (format!("{CLUSTER}{sops}"), "encrypted with SOPS"),
            (format!("kind: ENC[AES256_GCM,data:x]\n{sops}"), "encrypted with SOPS"),
            ("NAME\tCLOUD\tZONES\na.io\taws\tus-east-1a\n".into(), "only a table"),
            ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n".into(), "Git LFS pointer"),
            ("apiVersion: v1\nkind: Config\n".into(), "only a kubeconfig"),
            (format!("{GROUP}---\nkind: Pod\n"), "only instance groups and the kind \"Pod\""),
            ("# nothing yet\n".into(), "the input is empty"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(what), "{what}: {message}");
        }
    }

    #[test]
    fn one_of_2000_clusters_in_a_file_is_picked_with_its_groups() {
        let objects = |number| {
            let owner = format!("name: nodes, labels: {{kops.k8s.io/cluster: c{number}.io}}");
            let cluster = CLUSTER.replace("a.io", &format!("c{number}.io"));
            format!("---\n{cluster}---\n{}", GROUP.replace("name: nodes", &owner))
        };
        let file: String = (0..2000).map(objects).collect();
        let picked = Documents::parse(&[("c.yaml".into(), file.into())], Some("c1999.io")).unwrap();
        assert_eq!((picked.name(), picked.groups.len()), ("c1999.io", 1));
        assert_eq!(picked.groups[0]["metadata"]["labels"]["kops.k8s.io/cluster"], "c1999.io");
    }

    #[test]
    fn a_kind_in_the_wrong_case_is_refused_and_not_passed_over() {
        let text = format!("{CLUSTER}---\n{}", GROUP.replace("InstanceGroup", "instancegroup"));
        assert!(parse(text).unwrap_err().contains("must be spelled"));
    }

    #[test]
    fn input_that_does_not_say_which_cluster_is_refused() {
        assert!(parse(GROUP).unwrap_err().contains("no kOps Cluster"));
        let two = format!("{CLUSTER}---\n{}", CLUSTER.replace("a.io", "b.io"));
        assert!(parse(two).unwrap_err().contains("name one of a.io, b.io"));
        assert!(parse(CLUSTER.replace("v1alpha2", "v1alpha3")).unwrap_err().contains("v1alpha3"));
    }
}

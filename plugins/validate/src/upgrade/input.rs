//! The Cluster and its InstanceGroups, from files as people save them or from the state store.

use std::collections::BTreeMap;

use kops_cli::{Error, Exit};
use kops_model::{spec::ClusterSpec, yaml};
use serde::Deserialize;
use serde_json::Value;

/// The objects of one cluster, whole.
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

/// Other tools have a kind called Cluster too.
fn is_kops(object: &Value, kind: &str) -> bool {
    let group = object["apiVersion"].as_str().map(|version| version.split('/').next());
    let written = object["kind"].as_str().unwrap_or_default();
    written.eq_ignore_ascii_case(kind) && matches!(group, None | Some(Some("kops" | "kops.k8s.io")))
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

/// The rules know the fields by their stored names, which later API versions changed.
fn check_shape(object: &Value) -> Result<(), String> {
    let what = format!("{} {:?}", object["kind"].as_str().unwrap_or_default(), name_of(object));
    if object["kind"] != "Cluster" && object["kind"] != "InstanceGroup" {
        return Err(format!("the kind of {what} must be spelled Cluster or InstanceGroup"));
    }
    let version = object["apiVersion"].as_str().unwrap_or("unset");
    if !version.ends_with("/v1alpha2") && !version.ends_with("/v1alpha1") {
        return Err(format!("the apiVersion of {what} is {version}, not kops.k8s.io/v1alpha2"));
    }
    let broken = |key: &&str| !(object[key].is_object() || *key == "metadata" && object[key].is_null());
    ["metadata", "spec"]
        .into_iter()
        .find(broken)
        .map_or(Ok(()), |key| Err(format!("the {key} of {what} is not a mapping")))
}

impl Documents {
    /// Picks out the cluster called `wanted`, or the only one. Objects of other kinds are passed over.
    pub(crate) fn parse(sources: &[Source], wanted: Option<&str>) -> Result<Self, Error> {
        let (mut clusters, mut groups) = (BTreeMap::new(), BTreeMap::new());
        for (file, bytes) in sources {
            let broken = |cause: &dyn std::fmt::Display| refuse(format!("could not read {file}: {cause}"));
            for document in read_documents(bytes).map_err(|error| broken(&error))? {
                for object in flatten(document) {
                    let found = match () {
                        () if is_kops(&object, "Cluster") => &mut clusters,
                        () if is_kops(&object, "InstanceGroup") => &mut groups,
                        () => continue,
                    };
                    check_shape(&object).map_err(|error| broken(&error))?;
                    let owner =
                        object["metadata"]["labels"]["kops.k8s.io/cluster"].as_str().map(str::to_owned);
                    let key = (name_of(&object).to_owned(), owner);
                    if found.get(&key).is_some_and(|earlier| *earlier != object) {
                        return Err(broken(&format!(
                            "{} {:?} is given twice, with different content",
                            object["kind"], key.0
                        )));
                    }
                    found.insert(key, object);
                }
            }
        }
        let names: Vec<_> = clusters.keys().map(|(name, _)| name.clone()).collect();
        // The state store may leave the name out, since the path gives it.
        clusters.retain(|(name, _), _| name.is_empty() || wanted.is_none_or(|wanted| wanted == name));
        let (Some((_, mut cluster)), None) = (clusters.pop_first(), clusters.pop_first()) else {
            return Err(refuse(match (wanted, names.is_empty()) {
                (_, true) => "the input has no kOps Cluster; pass the output of `kops get -o yaml`".into(),
                (Some(wanted), false) => {
                    format!("the input has no Cluster {wanted:?}, only {}", names.join(", "))
                }
                (None, false) => format!("the input has several clusters; name one of {}", names.join(", ")),
            }));
        };
        if let Some(wanted) = wanted {
            cluster["metadata"]["name"] = wanted.into();
        }
        let ours = |owner: &Option<String>| {
            names.len() == 1 || owner.as_deref().is_none_or(|owner| owner == name_of(&cluster))
        };
        let groups =
            groups.into_iter().filter(|((_, owner), _)| ours(owner)).map(|(_, group)| group).collect();
        Ok(Self { cluster, groups })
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

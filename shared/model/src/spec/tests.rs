use super::*;

const GROUP: &str = "apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata:
  name: cp
  labels: null
spec:
  role: Master
  minSize: 1
  futureField: {a: 1}
  rollingUpdate:
    maxSurge: 25%
    maxUnavailable: 2
";

fn problem(text: &str) -> String {
    InstanceGroup::parse(text.as_bytes(), "cp").unwrap_err().to_string()
}

#[test]
fn a_stored_group_loads_and_unknown_fields_are_ignored() {
    let group = InstanceGroup::parse(GROUP.as_bytes(), "cp").unwrap();
    assert_eq!(group.spec.role, Role::ControlPlane);
    assert_eq!(group.spec.rolling_update.max_surge, Some(Amount::Percent(25)));
    assert_eq!(group.spec.rolling_update.max_unavailable, Some(Amount::Count(2)));
}

#[test]
fn a_group_reads_the_same_however_an_editor_saved_it() {
    let clean = InstanceGroup::parse(GROUP.as_bytes(), "cp").unwrap();
    let wide = format!("\u{feff}{GROUP}");
    let variants = [
        GROUP.replace('\n', "\r\n").into_bytes(),
        wide.clone().into_bytes(),
        wide.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        wide.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("---\n# note\n---\n{GROUP}---\n").into_bytes(),
    ];
    for bytes in variants {
        assert_eq!(InstanceGroup::parse(&bytes, "cp").unwrap(), clean);
    }
}

#[test]
fn a_broken_group_names_its_cause() {
    assert!(problem(&GROUP.replace("25%", "-1")).contains("neither a whole number"));
    assert!(problem(&GROUP.replace("Master", "Boss")).contains("spec.role"));
    assert!(problem(&GROUP.replace("minSize: 1", "minSize: one")).contains("line 8"));
    assert!(problem(&GROUP.replace("name: cp", "name: other")).contains("metadata.name"));
    assert!(problem(&GROUP.replace("InstanceGroup", "Cluster")).contains("its kind is Cluster"));
    assert!(problem(&GROUP.replace("v1alpha2", "v1alpha3")).contains("apiVersion"));
    assert!(problem(&format!("{GROUP}---\n{GROUP}")).contains("2 documents"));
    assert!(problem("").contains("no kind"));
}

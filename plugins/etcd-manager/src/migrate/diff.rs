//! The diff of a manifest, without the credentials that its `env` can hold.

use kops_etcd::manifest::Manifest;
use similar::TextDiff;

/// The changed lines, with one line of context. A context line may come from `env`, so the values that
/// `manifest` has there are masked.
pub(super) fn masked_diff(original: &str, migrated: &str, manifest: &Manifest) -> String {
    let secrets = manifest.environment_values();
    let mask = |line: &str| {
        let text = line[1.min(line.len())..].trim_start_matches([' ', '-']);
        let is_context = line.starts_with(' ') && !text.is_empty();
        if is_context && (text.contains("value") || secrets.iter().any(|value| value.contains(text.trim()))) {
            format!("{}value: (masked)\n", &line[..line.len() - text.len()])
        } else {
            format!("{line}\n")
        }
    };
    let diff = TextDiff::from_lines(original, migrated).unified_diff().context_radius(1).to_string();
    diff.lines().map(mask).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_beside_a_change_is_masked_however_it_is_written() {
        for env in [
            "env:\n    - name: KEY\n      value: hush",
            "env:\n    - name: KEY\n      value: |\n        hush",
            "env: [{name: KEY, value: hush}]",
        ] {
            let original =
                format!("kind: Pod\nspec:\n  containers:\n  - name: etcd-manager\n    {env}\n  a: 1\n");
            let changed = original.replace("a: 1", "a: 2");
            let diff = masked_diff(&original, &changed, &Manifest::parse(&original).unwrap());
            assert!(diff.contains("(masked)\n-  a: 1\n+  a: 2\n") && !diff.contains("hush"), "{diff}");
        }
    }
}

//! Reads the files and folders that `-f` names.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use kops_cli::{Error, Exit};
use kops_model::yaml::MAX_BYTES;

use super::input::Source;

/// The most files and folders that are looked at below one folder.
const MAX_ENTRIES: usize = 10_000;

/// Where the specs are in a folder that also holds a second Cluster, with kOps' defaults filled in.
struct Layout {
    cluster: &'static str,
    groups: &'static str,
    /// A path that only this layout has.
    known_by: &'static str,
}

/// A dump, its `kops` folder, and a cluster's folder in a state store.
const LAYOUTS: [Layout; 3] = [
    Layout { cluster: "kops/cluster.yaml", groups: "kops/instancegroups", known_by: "index.json" },
    Layout { cluster: "cluster.yaml", groups: "instancegroups", known_by: "cluster-completed.yaml" },
    Layout { cluster: "config", groups: "instancegroup", known_by: "instancegroup" },
];

/// The content of each file, and of the spec files in each folder.
pub(super) async fn read(paths: &[PathBuf]) -> Result<Vec<Source>, Error> {
    let mut sources = Vec::new();
    for path in paths {
        if kops_cli::input::is_stdin(path) || !path.is_dir() {
            sources.push(kops_cli::input::read(path).await?);
            continue;
        }
        let refuse = |cause| Error::new(Exit::Unknown, format!("could not read {}: {cause}", path.display()));
        let mut bytes_read = 0;
        for file in spec_files(path).map_err(|error| refuse(error.to_string()))? {
            let source = kops_cli::input::read(&file).await?;
            bytes_read += source.1.len();
            if bytes_read > MAX_BYTES {
                return Err(refuse(format!("its YAML is past the limit of {} MiB", MAX_BYTES >> 20)));
            }
            sources.push(source);
        }
    }
    Ok(sources)
}

/// The files in `folder` that may hold specs, sorted.
fn spec_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    for layout in LAYOUTS {
        let (cluster, groups) = (folder.join(layout.cluster), folder.join(layout.groups));
        if cluster.is_file() && folder.join(layout.known_by).exists() {
            let mut files = if groups.is_dir() { files_below(&groups)? } else { Vec::new() };
            files.insert(0, cluster);
            return Ok(files);
        }
    }
    let mut files = files_below(folder)?;
    files.retain(|file| {
        file.extension()
            .is_some_and(|end| ["yaml", "yml", "json"].iter().any(|it| end.eq_ignore_ascii_case(it)))
    });
    if files.is_empty() {
        return Err(io::Error::other("the folder has no .yaml, .yml or .json file"));
    }
    Ok(files)
}

/// The regular files at any depth, sorted. Hidden names are passed over, and so are links to folders.
fn files_below(root: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut files, mut folders, mut entries_seen) = (Vec::new(), vec![root.to_owned()], 0);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            entries_seen += 1;
            if entries_seen > MAX_ENTRIES {
                return Err(io::Error::other(format!("it is past the limit of {MAX_ENTRIES} files")));
            }
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            if entry.file_type()?.is_dir() {
                folders.push(entry.path());
            } else if entry.path().is_file() {
                files.push(entry.path());
            }
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these files are read when their folder is given.
    fn picked(files: &str) -> io::Result<String> {
        let root = tempfile::tempdir()?;
        for file in files.split(' ').map(|file| root.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap())?;
            fs::write(file, "")?;
        }
        let relative = |file: &PathBuf| file.strip_prefix(&root).unwrap().display().to_string();
        Ok(spec_files(root.path())?.iter().map(relative).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_plain_folder_gives_its_yaml_and_json_at_any_depth() {
        let files = "cluster.yaml groups/a.YML groups/b.json README.md .git/x.yaml ._cluster.yaml";
        assert_eq!(picked(files).unwrap(), "cluster.yaml groups/a.YML groups/b.json");
        assert!(picked("README.md").unwrap_err().to_string().contains("no .yaml"));
    }

    #[test]
    fn a_dump_and_a_state_store_give_only_the_specs_that_the_user_wrote() {
        for (specs, rest) in [
            ("kops/cluster.yaml kops/instancegroups/a.yaml", "index.json kops/cluster-completed.yaml"),
            ("cluster.yaml instancegroups/a.yaml", "cluster-completed.yaml"),
            ("config instancegroup/a", "cluster-completed.spec addons/a.yaml"),
        ] {
            assert_eq!(picked(&format!("{specs} {rest}")).unwrap(), specs);
        }
    }
}

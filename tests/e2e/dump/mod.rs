//! `kubectl kops-toolbox dump`.

mod cloud;
mod moto;
mod nodes;
mod resources;

use std::{
    fs,
    path::{Path, PathBuf},
};

/// `path`, and every file and folder below it.
fn walk(path: &Path) -> Vec<PathBuf> {
    let below = path.is_dir().then(|| fs::read_dir(path).unwrap()).into_iter().flatten();
    [path.to_owned()].into_iter().chain(below.flat_map(|entry| walk(&entry.unwrap().path()))).collect()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    walk(folder).into_iter().filter(|path| !path.is_dir()).collect()
}

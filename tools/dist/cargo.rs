//! Runs `cargo build` from a program that `cargo run` started. The demo includes this file too.

use std::{env, io, path::PathBuf, process::Command};

/// Builds with `arguments`, and returns the folder of the binaries of the running program's profile.
///
/// The arguments should select the running program too. The dependencies then keep the features that
/// they were just built with, and nothing is built twice.
pub fn build(arguments: &[&str]) -> io::Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(["build", "--locked"]).args(arguments);
    // `cargo run` set these variables for this program. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            cargo.env_remove(name);
        }
    }
    if !cargo.status()?.success() {
        return Err(io::Error::other("the plugins did not build"));
    }
    let program = env::current_exe()?;
    let folder = program.ancestors().skip(1).find(|folder| !folder.ends_with("examples"));
    folder.map(Into::into).ok_or_else(|| io::Error::other("this program is not in a target folder"))
}

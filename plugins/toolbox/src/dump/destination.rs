//! Where a dump goes: the folder of `--dir`, the file of `--archive`, both or neither.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use kops_cli::{Error, Exit};
use tempfile::TempDir;

use crate::{
    archive,
    bundle::{self, Bundle, BundlePath},
    flags::Flags,
};

pub(super) struct Destination {
    folder: Option<PathBuf>,
    archive: Option<(PathBuf, File)>,
    /// Holds `folder` if only an archive is wanted. Dropping it deletes it.
    _temporary: Option<TempDir>,
}

impl Destination {
    /// Creates the archive at once, so that a path that cannot be written fails before any collecting.
    pub(super) fn prepare(flags: &Flags) -> Result<Self, Error> {
        let mut destination = Self { folder: flags.dir.clone(), archive: None, _temporary: None };
        let Some(path) = &flags.archive else { return Ok(destination) };
        let file = bundle::create_private(path).map_err(|error| write_error(path, &error))?;
        destination.archive = Some((path.clone(), file));
        // Beside the archive, because the system's temporary folder may be too small.
        if flags.dir.is_none()
            && let Some(parent) = path.parent()
        {
            let temporary =
                tempfile::Builder::new().prefix(".kops-dump").tempdir_in(Path::new(".").join(parent))?;
            destination.folder = Some(temporary.path().join("bundle"));
            destination._temporary = Some(temporary);
        }
        Ok(destination)
    }

    /// The bundle's folder. There is none if the dump only prints the listing.
    pub(super) fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The error to report when the bundle's folder cannot be written.
    pub(super) fn write_error(&self, error: io::Error) -> Error {
        write_error(self.folder().unwrap_or(Path::new("")), &error)
    }

    /// Packs a closed bundle, if an archive is wanted.
    pub(super) fn pack(self, bundle: &Bundle, cluster: &str) -> Result<(), Error> {
        let (Some((path, file)), Some(folder)) = (self.archive, &self.folder) else { return Ok(()) };
        archive::pack(folder, &bundle.items(), BundlePath::new([cluster]).as_str(), file)
            .map_err(|error| write_error(&path, &error))
    }
}

fn write_error(path: &Path, error: &io::Error) -> Error {
    Error::new(Exit::Unknown, format!("could not write {}: {error}", path.display()))
}

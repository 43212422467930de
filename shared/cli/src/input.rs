//! Reads the files that `-f` names.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use kops_model::yaml::MAX_BYTES;

use crate::{Error, Exit};

/// A file's name for messages, and its content. `-` is stdin. Reading stops one byte past the size limit
/// on YAML, which is enough for the parser to refuse the file.
pub async fn read(path: &Path) -> Result<(String, Vec<u8>), Error> {
    let name = if is_stdin(path) { "stdin".into() } else { path.display().to_string() };
    let path = path.to_owned();
    match tokio::task::spawn_blocking(move || read_blocking(&path)).await? {
        Ok(bytes) => Ok((name, bytes)),
        Err(error) => Err(Error::new(Exit::Unknown, format!("could not read {name}: {error}"))),
    }
}

/// Whether `path` stands for stdin.
pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn read_blocking(path: &Path) -> io::Result<Vec<u8>> {
    let reader: Box<dyn Read> =
        if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

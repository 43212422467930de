//! A store in a folder on this machine.

use std::{
    fs,
    io::{self, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use kops_cloud::Sessions;
use kops_model::{Fault, FaultKind};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use crate::backend::{Backend, Call, Location, Object};

#[derive(Debug)]
struct Local;

pub(super) fn open(
    _scheme: &str,
    path: &str,
    _: &Sessions,
    step: &str,
) -> Result<(Arc<dyn Backend>, String), Fault> {
    if path.is_empty() {
        return Err(Fault::new(FaultKind::Rejected, step, "it names no folder"));
    }
    Ok((Arc::new(Local), path.to_owned()))
}

impl Backend for Local {
    fn id(&self) -> String {
        "file://".into()
    }

    fn read<'a>(&'a self, file: &'a Location) -> Call<'a, Option<Object>> {
        Box::pin(async {
            let bytes = unless_absent(tokio::fs::read(&file.path), format!("read {}", file.url)).await?;
            Ok(bytes.map(|bytes| Object { bytes, version: None, metadata: Default::default() }))
        })
    }

    fn read_range<'a>(&'a self, file: &'a Location, range: Range<u64>) -> Call<'a, Vec<u8>> {
        Box::pin(async move {
            let read = async {
                let (mut open, length) = (tokio::fs::File::open(&file.path).await?, range.end - range.start);
                let mut bytes = Vec::with_capacity(length as usize);
                open.seek(io::SeekFrom::Start(range.start)).await?;
                open.take(length).read_to_end(&mut bytes).await.map(|_| bytes)
            };
            let step = format!("read {}", file.url);
            unless_absent(read, step.clone())
                .await?
                .ok_or_else(|| Fault::new(FaultKind::NotFound, step, "it is gone"))
        })
    }

    fn delete<'a>(&'a self, file: &'a Location) -> Call<'a, ()> {
        Box::pin(async {
            unless_absent(tokio::fs::remove_file(&file.path), format!("delete {}", file.url)).await.map(drop)
        })
    }

    fn size<'a>(&'a self, file: &'a Location) -> Call<'a, Option<u64>> {
        Box::pin(async {
            let metadata =
                unless_absent(tokio::fs::metadata(&file.path), format!("read {}", file.url)).await?;
            Ok(metadata.map(|metadata| metadata.len()))
        })
    }

    fn list<'a>(&'a self, folder: &'a Location) -> Call<'a, Vec<String>> {
        Box::pin(async {
            let names =
                unless_absent(children(PathBuf::from(&folder.path)), format!("list {}", folder.url)).await?;
            Ok(names.unwrap_or_default())
        })
    }

    /// A file system has no conditional write, and kOps takes no lock. So a change in the moment since the
    /// store read the file is lost.
    fn write_if_unchanged<'a>(&'a self, file: &'a Location, _: &'a Object, bytes: &'a [u8]) -> Call<'a, ()> {
        self.write_like(file, file, bytes)
    }

    fn write_like<'a>(
        &'a self,
        file: &'a Location,
        reference: &'a Location,
        bytes: &'a [u8],
    ) -> Call<'a, ()> {
        Box::pin(async {
            let step = format!("write {}", file.url);
            let span = span(&step);
            write_atomically(Path::new(&file.path), Path::new(&reference.path), bytes).map_err(|error| {
                span.record("error", error.to_string());
                Fault::caused_by(FaultKind::Rejected, step, &error)
            })
        })
    }
}

async fn children(folder: PathBuf) -> io::Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        Ok(format!("{}{}", entry.file_name().display(), if entry.path().is_dir() { "/" } else { "" }))
    };
    tokio::task::spawn_blocking(move || folder.read_dir()?.map(name).collect()).await?
}

/// Writes a temporary file and renames it, so that neither a reader nor a crash finds half a file.
fn write_atomically(path: &Path, reference: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(fs::metadata(reference)?.permissions())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

fn span(step: &str) -> tracing::Span {
    tracing::info_span!("local store", step, error = tracing::field::Empty)
}

/// Runs `read` in a span. `None` if the file does not exist.
async fn unless_absent<T>(
    read: impl Future<Output = io::Result<T>>,
    step: String,
) -> Result<Option<T>, Fault> {
    let span = span(&step);
    let error = match read.await {
        Ok(value) => return Ok(Some(value)),
        Err(error) => error,
    };
    span.record("error", error.to_string());
    match error.kind() {
        io::ErrorKind::NotFound => Ok(None),
        io::ErrorKind::PermissionDenied => Err(Fault::caused_by(FaultKind::Denied, step, &error)),
        _ => Err(Fault::caused_by(FaultKind::Rejected, step, &error)),
    }
}

//! The folder that a dump fills, and the index that gives the outcome of each item.
//!
//! Everything reaches the disk through here: redacted, under a name that cannot leave the folder, and
//! readable by its owner alone.

mod path;
mod writer;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::{self, File},
    io::{self, BufWriter, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use serde::Serialize;
use serde_json::Value;
use tokio::sync::Notify;

pub(crate) use self::{path::BundlePath, writer::Writer};
use crate::{flags::Syntax, redact::Redactor};

pub(crate) const INDEX: &str = "index.json";
pub(crate) const SUMMARY: &str = "summary.md";
const FORMAT_VERSION: u32 = 1;
/// A file that takes up disk space until the dump ends, so that a full disk still has room for the index.
const RESERVE_FILE: &str = ".reserve";
const RESERVE_BYTES: usize = 4 << 20;
/// The error that the index gives for an item whose collector was still running.
pub(crate) const UNFINISHED: &str = "the time was up, or the dump was stopped";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Ok,
    Truncated,
    Failed,
    Skipped,
}

/// One entry of the index: a file, or a folder that stands for all that should be in it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Item {
    pub(crate) path: BundlePath,
    pub(crate) status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<Arc<str>>,
    /// Whether this run made a file of that name.
    #[serde(skip)]
    pub(crate) written: bool,
    /// Set by [`Bundle::mark_unfinished`], and cleared by any later outcome.
    #[serde(skip)]
    unfinished: bool,
}

/// The output folder of one dump. Collectors run concurrently and share it.
pub(crate) struct Bundle {
    /// Absent when only the listing is printed. Outcomes are still kept then.
    root: Option<PathBuf>,
    cluster: String,
    pub(crate) redactor: Redactor,
    items: Mutex<BTreeMap<BundlePath, Item>>,
    disk_full: Notify,
}

impl Bundle {
    /// Creates the folder, with an index that says it is incomplete.
    pub(crate) fn open(root: Option<&Path>, cluster: &str, redactor: Redactor) -> io::Result<Self> {
        let (items, disk_full) = Default::default();
        let bundle =
            Self { root: root.map(Path::to_owned), cluster: cluster.to_owned(), redactor, items, disk_full };
        if let Some(root) = root {
            bundle.write_index(root, false)?;
            _ = create_private(&root.join(RESERVE_FILE))
                .and_then(|mut file| file.write_all(&vec![1; RESERVE_BYTES]));
        }
        Ok(bundle)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<BundlePath, Item>> {
        self.items.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records an item's outcome. A later record of the same name replaces it.
    pub(crate) fn record(&self, name: &BundlePath, status: Status, error: Option<&dyn Display>) {
        let error = error.map(|error| self.redactor.text(&error.to_string()).into());
        let mut items = self.lock();
        let written = items.get(name).is_some_and(|item| item.written);
        items.insert(name.clone(), Item { path: name.clone(), status, error, written, unfinished: false });
    }

    pub(crate) fn fail(&self, name: &BundlePath, error: impl Display) {
        self.record(name, Status::Failed, Some(&error));
    }

    /// Records something that was left out on purpose. It does not make the dump partial.
    pub(crate) fn skip(&self, name: &BundlePath, why: impl Display) {
        self.record(name, Status::Skipped, Some(&why));
    }

    /// Records `name` as failed in advance, in case the dump ends before it has another outcome.
    pub(crate) fn mark_unfinished(&self, name: &BundlePath) {
        self.fail(name, UNFINISHED);
        self.lock().entry(name.clone()).and_modify(|item| item.unfinished = true);
    }

    /// Runs `work`. If it is dropped before its end, the index says that `name` is unfinished.
    pub(crate) async fn track<T>(&self, name: &BundlePath, work: impl Future<Output = T>) -> T {
        self.mark_unfinished(name);
        let value = work.await;
        let mut items = self.lock();
        if items.get(name).is_some_and(|item| item.unfinished) {
            items.remove(name);
        }
        value
    }

    /// Starts a log, which is redacted line by line and cut after `limit` bytes of input.
    pub(crate) fn create_log(&self, name: &BundlePath, limit: u64) -> Writer<'_> {
        self.create_document(name).redacting(self.redactor.lines(), limit)
    }

    /// Starts a file whose content the caller has redacted with [`Redactor::object`].
    pub(crate) fn create_document(&self, name: &BundlePath) -> Writer<'_> {
        self.writer(name, create_private)
    }

    /// Continues a document that this run created. Writing starts `tail` bytes before its end.
    pub(crate) fn reopen_document(&self, name: &BundlePath, tail: u8) -> Writer<'_> {
        self.writer(name, |path| {
            let mut file = File::options().write(true).open(path)?;
            file.seek(SeekFrom::End(-i64::from(tail))).map(|_| file)
        })
    }

    pub(crate) fn status(&self, name: &BundlePath) -> Option<Status> {
        self.lock().get(name).map(|item| item.status)
    }

    pub(crate) fn remove_from_index(&self, name: &BundlePath) {
        self.lock().remove(name);
    }

    fn writer(&self, name: &BundlePath, open: impl FnOnce(&Path) -> io::Result<File>) -> Writer<'_> {
        self.record(name, Status::Truncated, Some(&UNFINISHED));
        let mut writer = Writer::new(self, name);
        if let Some(root) = &self.root {
            let written = writer.open(|| open(&root.join(name.as_str())));
            self.lock().entry(name.clone()).and_modify(|item| item.written = written);
        }
        writer
    }

    /// Saves a whole text, redacted.
    pub(crate) fn save_text(&self, name: &BundlePath, text: &[u8]) {
        let mut writer = self.create_log(name, u64::MAX);
        writer.write(text);
        writer.finish();
    }

    /// Saves a whole object, redacted.
    pub(crate) fn save_object(&self, name: &BundlePath, mut object: Value, syntax: Syntax) {
        self.redactor.object(&mut object);
        let mut writer = self.create_document(name);
        writer.write(syntax.render(&object).as_bytes());
        writer.finish();
    }

    /// Resolves once a write has found the disk full.
    pub(crate) async fn disk_full(&self) {
        self.disk_full.notified().await;
    }

    pub(crate) fn items(&self) -> Vec<Item> {
        self.lock().values().cloned().collect()
    }

    /// The items that make the dump partial.
    pub(crate) fn incomplete_items(&self) -> Vec<Item> {
        self.lock()
            .values()
            .filter(|item| matches!(item.status, Status::Failed | Status::Truncated))
            .cloned()
            .collect()
    }

    /// Frees the reserve, and writes the summary and the index.
    pub(crate) fn close(&self, summary: &str) -> io::Result<()> {
        let Some(root) = &self.root else { return Ok(()) };
        _ = fs::remove_file(root.join(RESERVE_FILE));
        self.save_text(&BundlePath::new([SUMMARY]), summary.as_bytes());
        self.write_index(root, self.incomplete_items().is_empty())
    }

    fn write_index(&self, root: &Path, complete: bool) -> io::Result<()> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Index<'a> {
            format_version: u32,
            cluster: &'a str,
            complete: bool,
            items: Vec<Item>,
        }
        let mut file = BufWriter::new(create_private(&root.join(INDEX))?);
        serde_json::to_writer_pretty(
            &mut file,
            &Index { format_version: FORMAT_VERSION, cluster: &self.cluster, complete, items: self.items() },
        )?;
        file.write_all(b"\n").and_then(|()| file.flush())
    }
}

/// Makes a new file that only its owner can read, in folders that only its owner can enter. An old file
/// is removed first, since it might have a wider mode or be a link to elsewhere.
pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    let (mut folders, mut options) = (fs::DirBuilder::new(), fs::OpenOptions::new());
    #[cfg(unix)]
    {
        std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    folders.recursive(true).create(path.parent().unwrap_or(Path::new("")))?;
    if fs::symlink_metadata(path).is_ok_and(|old| old.is_file() || old.is_symlink()) {
        fs::remove_file(path)?;
    }
    options.write(true).create_new(true).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bundle(root: &Path) -> Bundle {
        Bundle::open(Some(root), "a.io", Redactor::new(Vec::new())).unwrap()
    }

    #[test]
    fn version_1_of_the_index_gives_each_outcome() {
        let root = tempfile::tempdir().unwrap();
        let bundle = bundle(root.path());
        assert!(
            !bundle.create_log(&BundlePath::new(["n", "cut.log"]), 12).write(b"one\nAKIAABCDEFGHIJKLMNOP\n")
        );
        bundle.skip(&BundlePath::new(["left"]), "too many");
        bundle.close("").unwrap();
        assert_eq!(fs::read_to_string(root.path().join("n/cut.log")).unwrap(), "one\n");
        let index: Value = serde_json::from_slice(&fs::read(root.path().join(INDEX)).unwrap()).unwrap();
        let items = serde_json::json!([
            {"path": "left", "status": "skipped", "error": "too many"},
            {"path": "n/cut.log", "status": "truncated", "error": "it is larger than --max-file-size"},
            {"path": "summary.md", "status": "ok"},
        ]);
        assert_eq!(
            index,
            serde_json::json!({"formatVersion": 1, "cluster": "a.io", "complete": false, "items": items})
        );
    }

    #[test]
    fn finished_work_leaves_the_index_even_if_a_pattern_redacts_its_placeholder() {
        let redactor = Redactor::new(vec![regex::bytes::Regex::new("dump").unwrap()]);
        let bundle = Bundle::open(None, "a.io", redactor).unwrap();
        let [finished, dropped] = ["finished", "dropped"].map(|name| BundlePath::new([name]));
        futures::FutureExt::now_or_never(bundle.track(&finished, async {}));
        futures::FutureExt::now_or_never(bundle.track(&dropped, std::future::pending::<()>()));
        assert_eq!([bundle.status(&finished), bundle.status(&dropped)], [None, Some(Status::Failed)]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_full_disk_fails_the_item_stops_the_dump_and_leaves_an_index() {
        let root = tempfile::tempdir().unwrap();
        let bundle = bundle(root.path());
        let mut writer =
            bundle.writer(&BundlePath::new(["a.log"]), |_| File::options().write(true).open("/dev/full"));
        writer.write(b"text");
        writer.finish();
        assert!(futures::FutureExt::now_or_never(bundle.disk_full()).is_some());
        bundle.close("").unwrap();
        assert!(fs::read_to_string(root.path().join(INDEX)).unwrap().contains("No space left"));
        assert!(!root.path().join(RESERVE_FILE).exists());
    }

    #[cfg(unix)]
    #[test]
    fn folders_and_files_are_private() {
        use std::os::unix::fs::PermissionsExt;
        let root = tempfile::tempdir().unwrap();
        bundle(&root.path().join("new")).save_text(&BundlePath::new(["n", "a.log"]), b"text");
        let mode = |path| fs::metadata(root.path().join(path)).unwrap().permissions().mode() & 0o777;
        assert_eq!(["new", "new/n", "new/n/a.log", "new/index.json"].map(mode), [0o700, 0o700, 0o600, 0o600]);
    }
}

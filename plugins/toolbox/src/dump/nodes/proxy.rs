//! What a kubelet offers through the API server: its settings, and the files of `/var/log`.

use super::{
    files::{self, NodePaths},
    targets::Target,
};
use crate::{bundle::BundlePath, dump::Dump};

const MAX_LISTING_BYTES: usize = 1 << 20;

pub(super) async fn collect(dump: &Dump<'_>, target: &Target) {
    let Some(node) = target.node.as_deref().filter(|node| is_url_safe(node)) else { return };
    let (base, mut paths) = (format!("/api/v1/nodes/{node}/proxy"), NodePaths::new(&target.folder));
    copy(dump, &format!("{base}/configz"), &paths.allocate("configz.json")).await;
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        let mut page = Vec::new();
        let read = async {
            let keep = |bytes: &[u8]| {
                page.extend(bytes);
                page.len() < MAX_LISTING_BYTES
            };
            let path = format!("{base}/logs/{folder}");
            dump.connection.client().await?.download("list the node's logs", &path, keep).await
        };
        if let Err(fault) = read.await {
            return dump.bundle.fail(&target.folder.join("logs"), fault);
        }
        let page = String::from_utf8_lossy(&page).into_owned();
        for link in page.split("href=\"").skip(1).filter_map(|rest| rest.split('"').next()) {
            let path = format!("{folder}{link}");
            if folder.is_empty() && files::is_log_folder(&path) {
                folders.push(path);
            } else if is_url_safe(link) && files::is_log(&path) {
                copy(dump, &format!("{base}/logs/{path}"), &paths.allocate(&format!("/var/log/{path}")))
                    .await;
            }
        }
    }
}

/// Whether it can stand as one element of a URL's path.
fn is_url_safe(name: &str) -> bool {
    !name.starts_with('.') && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

async fn copy(dump: &Dump<'_>, path: &str, name: &BundlePath) {
    let start = || dump.bundle.create_log(name, dump.flags.max_file_size);
    let (mut writer, mut compressed) = (None, false);
    let save = |bytes: &[u8]| {
        compressed = writer.is_none() && files::is_compressed(bytes);
        !compressed && (bytes.is_empty() || writer.get_or_insert_with(start).write(bytes))
    };
    let outcome = async {
        dump.connection.client().await?.download("read it through the node proxy", path, save).await
    };
    match (outcome.await, writer) {
        _ if compressed => dump.bundle.skip(name, files::COMPRESSED),
        (Ok(()), writer) => writer.unwrap_or_else(start).finish(),
        (Err(fault), Some(writer)) => writer.fail(fault),
        (Err(fault), None) => dump.bundle.fail(name, fault),
    }
}

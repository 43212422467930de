//! What a kubelet offers through the API server: its settings, and the files of `/var/log`.

use super::{
    files::{self, Places},
    targets::Target,
};
use crate::{bundle::Name, dump::Dump};

const LONGEST_LISTING: usize = 1 << 20;

pub(super) async fn collect(dump: &Dump<'_>, target: &Target) {
    let Some(node) = target.node.as_deref().filter(|node| is_plain(node)) else { return };
    let (base, mut places) = (format!("/api/v1/nodes/{node}/proxy"), Places::new(&target.folder));
    copy(dump, &format!("{base}/configz"), &places.of("configz.json")).await;
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        let mut page = Vec::new();
        let read = async {
            let keep = |bytes: &[u8]| {
                page.extend(bytes);
                page.len() < LONGEST_LISTING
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
            } else if is_plain(link) && files::is_log(&path) {
                copy(dump, &format!("{base}/logs/{path}"), &places.of(&format!("/var/log/{path}"))).await;
            }
        }
    }
}

/// Whether it can stand as one element of a URL's path.
fn is_plain(name: &str) -> bool {
    !name.starts_with('.') && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

async fn copy(dump: &Dump<'_>, path: &str, name: &Name) {
    let start = || dump.bundle.log(name, dump.flags.max_file_size);
    let (mut writer, mut packed) = (None, false);
    let save = |bytes: &[u8]| {
        packed = writer.is_none() && files::is_packed(bytes);
        !packed && (bytes.is_empty() || writer.get_or_insert_with(start).write(bytes))
    };
    let outcome = async {
        dump.connection.client().await?.download("read it through the node proxy", path, save).await
    };
    match (outcome.await, writer) {
        _ if packed => dump.bundle.skip(name, files::PACKED),
        (Ok(()), writer) => writer.unwrap_or_else(start).finish(),
        (Err(fault), Some(writer)) => writer.abandon(fault),
        (Err(fault), None) => dump.bundle.fail(name, fault),
    }
}

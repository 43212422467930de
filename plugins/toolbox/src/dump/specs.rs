//! The cluster's specs and static pod manifests. Only these folders of the store are ever read, so never
//! `pki/`, `secrets/` or a snapshot.

use futures::future::join_all;
use kops_model::yaml;
use kops_store::Store;

use super::Dump;
use crate::{bundle::BundlePath, flags::Syntax};

pub(super) async fn collect(dump: &Dump<'_>) {
    let root = BundlePath::new(["kops"]);
    let (Ok(Some(store)), Ok(specs)) = (dump.connection.store().await, dump.connection.specs().await) else {
        return dump.bundle.skip(&root, "there is no state store");
    };
    let written_by_user = async {
        copy(dump, store, &format!("{}/config", dump.name), root.join("cluster.yaml")).await;
        copy_folder(
            dump,
            store,
            &format!("{}/instancegroup", dump.name),
            root.join("instancegroups"),
            ".yaml",
        )
        .await;
    };
    let generated = async {
        let base = match store.config_base(&specs.cluster) {
            Ok(base) => base,
            Err(fault) => return dump.bundle.fail(&root.join("manifests"), fault),
        };
        copy(dump, &base, "cluster-completed.spec", root.join("cluster-completed.yaml")).await;
        for folder in ["etcd", "static", "channels"] {
            copy_folder(dump, &base, &format!("manifests/{folder}"), root.join("manifests").join(folder), "")
                .await;
        }
        dump.summary.borrow_mut().kops = store.last_kops(&specs.cluster).await.ok().flatten();
    };
    futures::join!(written_by_user, generated);
}

async fn copy_folder(dump: &Dump<'_>, store: &Store, folder: &str, into: BundlePath, suffix: &str) {
    match store.list(folder).await {
        Ok(files) => {
            let files = files.iter().filter(|file| !file.ends_with('/'));
            join_all(files.map(async |file| {
                copy(dump, store, &format!("{folder}/{file}"), into.join(&format!("{file}{suffix}"))).await
            }))
            .await;
        }
        Err(fault) => dump.bundle.fail(&into, fault),
    }
}

/// A file is redacted by its structure, so one that cannot be parsed is not saved.
async fn copy(dump: &Dump<'_>, store: &Store, path: &str, name: BundlePath) {
    let documents = match store.read(path).await {
        Ok(None) => return,
        Ok(Some(bytes)) => yaml::documents(&bytes)
            .map_err(|error| format!("it cannot be parsed, and so not redacted: {error}")),
        Err(fault) => Err(fault.to_string()),
    };
    match documents {
        Ok(documents) => {
            let render = |mut document| {
                dump.bundle.redactor.object(&mut document);
                Syntax::Yaml.render(&document)
            };
            let texts: Vec<_> =
                documents.into_iter().filter(|document| !document.is_null()).map(render).collect();
            let mut writer = dump.bundle.create_document(&name);
            writer.write(texts.join("---\n").as_bytes());
            writer.finish();
        }
        Err(error) => dump.bundle.fail(&name, error),
    }
}

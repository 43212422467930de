//! Where state, keys, backups and files are kept.

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::Rule,
};

/// The fields with the URLs of the cluster's state, secrets, keys and etcd backups.
fn store_urls<'a>(upgrade: &Upgrade<'a>) -> impl Iterator<Item = Field<'a>> {
    let state = ["configBase", "secretStore", "keyStore"].map(|key| upgrade.spec(key));
    state.into_iter().chain(upgrade.in_etcd_clusters("backups.backupStore"))
}

/// A hit if `store` is an Azure URL that does not start with the storage account, or may not.
fn azure_url_without_account(upgrade: &Upgrade, store: &Field) -> Option<Hit> {
    let url = store.text();
    let parts = url.strip_prefix("azureblob://")?.split('/').filter(|part| !part.is_empty());
    let before_cluster_name: Vec<_> = parts.take_while(|part| *part != upgrade.documents.name()).collect();
    match before_cluster_name[..] {
        // An account's name has only letters and digits. Such a URL may be ACCOUNT/CONTAINER, or the old
        // CONTAINER/FOLDER. A cluster that kOps 1.35.1 has already updated must have the new form.
        [first, _, ..] if first.chars().all(|c| c.is_ascii_alphanumeric()) => {
            let hit = store.hit_if(upgrade.from.kops.numbers() < (1, 35, 1))?;
            Some(hit.unknown_because("its first part may be an account or a container"))
        }
        _ => Some(store.hit()),
    }
}

fn refused_file_repository(upgrade: &Upgrade) -> Vec<Hit> {
    let repository = upgrade.spec("assets.fileRepository");
    let url = repository.text().to_lowercase();
    let has_scheme = |scheme: &str| url.starts_with(&format!("{scheme}://"));
    let is_bucket_of_own_cloud = [("aws", "s3"), ("gce", "gs"), ("azure", "azureblob")]
        .iter()
        .any(|(cloud, scheme)| upgrade.runs_on(cloud) && has_scheme(scheme));
    let is_accepted =
        has_scheme("http") || has_scheme("https") || (is_bucket_of_own_cloud && upgrade.target_kops() >= 37);
    hits(repository.hit_if(repository.is_set() && !is_accepted))
}

/// The host of an Azure Blob URL, which is its storage account.
fn azure_account(url: &Field) -> Option<String> {
    Some(url.text().strip_prefix("azureblob://")?.split('/').next()?.to_owned())
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "Vault is no longer supported as a store",
        remedy: "Copy the secrets and keys to the state store, and remove the field",
        check: |upgrade| hits(store_urls(upgrade).filter_map(|store| store.hit_if_starts_with("vault://"))),
        ..Rule::error("vault-store", 26)
    },
    Rule {
        message: "An azureblob URL now has to start with the storage account",
        remedy: "Unset AZURE_STORAGE_ACCOUNT, and write the URL and KOPS_STATE_STORE as azureblob://ACCOUNT/CONTAINER/PATH",
        link: Some("https://kops.sigs.k8s.io/releases/1.36-notes/"),
        check: |upgrade| {
            hits(store_urls(upgrade).filter_map(|store| azure_url_without_account(upgrade, &store)))
        },
        ..Rule::error("azure-store-url", 35)
    },
    Rule {
        message: "kOps refuses a file repository that is not HTTP or HTTPS or, from 1.37, a bucket of the cluster's own cloud",
        remedy: "Give the repository's https:// URL",
        check: refused_file_repository,
        ..Rule::error("file-repository-url", 36)
    },
    Rule {
        message: "kOps refuses an azureblob store outside the storage account of spec.configBase",
        remedy: "Move it into that account",
        only_if: |upgrade| upgrade.spec("configBase").is_set(),
        check: |upgrade| {
            let of_state = azure_account(&upgrade.spec("configBase"));
            let is_elsewhere =
                |store: &Field| azure_account(store).is_some() && azure_account(store) != of_state;
            hits(store_urls(upgrade).filter_map(|store| store.hit_if(is_elsewhere(&store))))
        },
        ..Rule::error("azure-store-account", 35)
    },
    Rule {
        message: "kOps no longer takes the storage account from the environment, and this state store names none",
        remedy: "Set spec.cloudConfig.azure.storageAccountID, or move the state to Azure Blob",
        only_if: |upgrade| {
            upgrade.runs_on("azure") && !upgrade.spec("cloudConfig.azure.storageAccountID").is_set()
        },
        check: |upgrade| {
            let state = upgrade.spec("configBase");
            hits(state.hit_if(state.is_set() && azure_account(&state).is_none()))
        },
        ..Rule::error("azure-state-store", 35)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let store = |url: &str| case(&format!("configBase: '{url}/a.example.com'"));
        let on = |cloud: &str, more: &str| case(&format!("{{cloudProvider: {cloud}, {more}}}"));
        let bucket = |cloud| on(cloud, "assets: {fileRepository: 's3://b'}");
        let keys =
            |url: &str| on("azure", &format!("configBase: 'azureblob://one/state', keyStore: '{url}'"));
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("vault-store", case("keyStore: vault://v/keys"), case("keyStore: s3://vault/keys")),
                (
                    "azure-store-url",
                    store("azureblob://state"),
                    store("azureblob://account/state").kops(36, 36),
                ),
                ("azure-store-url", store("azureblob://my-state/folder"), store("s3://state")),
                (
                    "file-repository-url",
                    bucket("aws"),
                    on("aws", "assets: {fileRepository: 'https://example.com'}"),
                ),
                ("file-repository-url", bucket("gce").kops(36, 37), bucket("aws").kops(36, 37)),
                ("azure-store-account", keys("azureblob://two/keys"), keys("azureblob://one/keys")),
                (
                    "azure-state-store",
                    on("azure", "configBase: 's3://b'"),
                    on("azure", "configBase: 's3://b', cloudConfig: {azure: {storageAccountID: a}}"),
                ),
            ],
        );
    }

    #[test]
    fn an_azure_url_that_reads_both_ways_is_unknown() {
        assert!(case("configBase: azureblob://one/two/a.example.com").findings("azure-store-url")[0].unknown);
    }
}

//! `migrate -f`: rewrites one manifest and prints it.

use std::path::Path;

use kops_cli::{Error, Exit, input, output};
use kops_cluster::Connection;
use kops_etcd::manifest::{Manifest, utils_image};
use kops_model::{spec::Assets, variable, yaml};

use super::flags::{Flags, Target};

const BYTE_ORDER_MARK: &str = "\u{feff}";

pub(super) async fn run(flags: &Flags, path: &Path) -> Result<Exit, Error> {
    let (name, bytes) = input::read(path).await?;
    let unreadable = |error| Error::new(Exit::Unknown, format!("could not read {name}: {error}"));
    let input = yaml::Input::new(&bytes).map_err(unreadable)?;
    let documents = input.documents().map_err(unreadable)?;
    let refused = |refusal| Error::new(Exit::No, format!("refusing to rewrite {name}: {refusal}"));
    let manifest = Manifest::from_documents(input.text(), documents).map_err(refused)?;
    let rewritten = match flags.to.unwrap_or(Target::ImageVolumes) {
        Target::ImageVolumes if flags.utils_image.is_some() || flags.kops.is_some() => {
            return Err(Error::new(Exit::Unknown, "--utils-image and --kops are for --to init-containers"));
        }
        Target::ImageVolumes => manifest.to_image_volumes(),
        Target::InitContainers => manifest.to_init_containers(&utils(flags).await?),
    };
    let rewritten = rewritten.map_err(refused)?;
    // The output differs from a UTF-8 input only in the lines that were rewritten, so its mark is put back.
    let mark = if bytes.starts_with(BYTE_ORDER_MARK.as_bytes()) { BYTE_ORDER_MARK } else { "" };
    output::print_verbatim(&format!("{mark}{rewritten}")).map(|()| Exit::Yes)
}

/// The state store is read only if there is one, and only here, for the spec's registry and proxy.
async fn utils(flags: &Flags) -> Result<String, Error> {
    if let Some(image) = &flags.utils_image {
        return Ok(image.clone());
    }
    let mut kops = flags.kops.clone().or_else(|| variable::text("KOPS_BASE_URL"));
    let mut assets = Assets::default();
    if flags.cluster.has_store()? {
        let connection = Connection::new(flags.cluster.locate(false)?);
        let cluster = &connection.specs().await?.cluster;
        assets = cluster.spec.assets.clone();
        if kops.is_none()
            && let Some(store) = connection.store().await?
        {
            kops = store.last_kops(cluster).await?.map(|version| version.to_string());
        }
    }
    let unknown = || {
        Error::new(
            Exit::Unknown,
            "init containers need the kops-utils-cp image; pass --utils-image or --kops",
        )
    };
    Ok(utils_image(&kops.ok_or_else(unknown)?, &assets)?)
}

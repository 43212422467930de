//! `cargo dist`: builds release archives, checksums, man pages and a krew manifest for each plugin.

mod archives;
mod cargo;
mod krew;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Build what a release publishes
#[derive(Parser)]
#[command(bin_name = "cargo dist")]
struct Flags {
    /// The folder to fill. Archives of other platforms that are in it get into the manifests too
    #[arg(long, value_name = "DIR", default_value = "dist")]
    out: PathBuf,
    /// Where the archives will be served from [default: the folder, as a file URL]
    #[arg(long, value_name = "URL")]
    url: Option<String>,
    /// Build nothing, and only write checksums and manifests for the archives in the folder
    #[arg(long)]
    manifests_only: bool,
}

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A plugin, known by the definition of its command line.
struct Plugin(clap::Command);

impl Plugin {
    /// The name of the executable, such as `kubectl-kops_rolling_update`.
    fn binary(&self) -> &str {
        self.0.get_name()
    }

    /// The name that kubectl and krew use, such as `kops-rolling-update`.
    fn name(&self) -> String {
        self.binary().trim_start_matches("kubectl-").replace('_', "-")
    }
}

/// Makes the binaries smaller on the target where Rust links with lld. It folds identical code, and leaves
/// out the index of unwind tables, since a release aborts on a panic. A profile cannot set these flags. The
/// `dist` alias in `.cargo/config.toml` passes them too, or everything would be built twice.
const SMALLER_LINKING: &str =
    "target.x86_64-unknown-linux-gnu.rustflags=['-Clink-arg=-Wl,--icf=all,--no-eh-frame-hdr']";

fn main() -> Result<()> {
    let flags = Flags::parse();
    let plugins = kops_plugins::commands().map(Plugin);
    fs::create_dir_all(&flags.out).with_context(|| format!("could not create {}", flags.out.display()))?;
    if !flags.manifests_only {
        ensure!(!cfg!(debug_assertions), "run it as `cargo dist`, which builds with the dist profile");
        let packages = ["-p", "kops-plugins", "-p", "kops-dist"];
        let binaries =
            cargo::build(&[["--profile", "dist", "--config", SMALLER_LINKING], packages].concat())?;
        archives::write(&plugins, &binaries, &flags.out)?;
    }
    let url = match flags.url {
        Some(url) => url,
        None => format!("file://{}", flags.out.canonicalize()?.display()),
    };
    krew::write(&plugins, &flags.out, url.trim_end_matches('/'))?;
    eprintln!("Wrote {}", flags.out.display());
    Ok(())
}

//! The command line of `dump`.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{ArgAction, Args, ValueEnum};
use kops_cli::flags::{ClusterFlags, boolean, duration};
use kops_model::variable;
use regex::bytes::Regex;

#[derive(Debug, Args)]
pub(crate) struct Flags {
    /// The form of the listing and of the resource files
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    pub(crate) output: Syntax,
    /// Save the bundle in this folder. Without it or --archive, only the cloud listing is printed
    #[arg(long, value_name = "DIR", add = kops_cli::Complete::Paths)]
    pub(crate) dir: Option<PathBuf>,
    /// Pack the bundle into this file
    #[arg(long, value_name = "FILE.tar.gz", add = kops_cli::Complete::Paths)]
    pub(crate) archive: Option<PathBuf>,
    /// Save Kubernetes resources and pod logs [default: whether $KOPS_TOOLBOX_DUMP_K8S_RESOURCES is set]
    #[arg(long, value_name = "BOOL", value_parser = boolean, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) k8s_resources: Option<bool>,
    /// List the cloud's resources
    #[arg(long, value_name = "BOOL", value_parser = boolean, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value = "true", default_missing_value = "true")]
    pub(crate) cloud_resources: bool,
    /// Also hide whatever matches this pattern within a line; repeatable
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    pub(crate) redact: Vec<Regex>,
    /// Exit 1 unless everything was collected
    #[arg(long)]
    pub(crate) strict: bool,
    /// Only journal and pod log lines from this long ago on
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Limits")]
    pub(crate) since: Option<Duration>,
    /// The most of one log to keep, such as 512Ki or 1Gi; 0 is no limit
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "64Mi", help_heading = "Limits")]
    pub(crate) max_file_size: u64,
    /// The most nodes to visit. The control plane is always visited
    #[arg(long, value_name = "N", default_value_t = 500, help_heading = "Limits")]
    pub(crate) max_nodes: usize,
    /// How many nodes to visit at once
    #[arg(long, value_name = "N", default_value = "32", help_heading = "Limits")]
    pub(crate) parallel: NonZeroUsize,
    /// The limit on one node, connecting included
    #[arg(long, value_name = "DURATION", value_parser = node_timeout, default_value = "1m", help_heading = "Limits")]
    pub(crate) node_dump_timeout: Duration,
    /// The limit on the whole run
    #[arg(long, value_name = "DURATION", value_parser = positive, default_value = "30m", help_heading = "Limits")]
    pub(crate) timeout: Duration,
    /// The SSH key [default: your agent, SSH config and usual key files]
    #[arg(long, value_name = "FILE", add = kops_cli::Complete::Paths, help_heading = "SSH")]
    pub(crate) private_key: Option<PathBuf>,
    /// The SSH user [default: the usual one of each node's image, else ubuntu]
    #[arg(long, value_name = "USER", help_heading = "SSH")]
    pub(crate) ssh_user: Option<String>,
    /// An SSH config to use in place of your own
    #[arg(long, value_name = "FILE", add = kops_cli::Complete::Paths, help_heading = "SSH")]
    pub(crate) ssh_config: Option<PathBuf>,
    /// The jump host [default: the cluster's bastion, if it has one]
    #[arg(long, value_name = "[USER@]HOST[:PORT]", help_heading = "SSH")]
    pub(crate) bastion: Option<String>,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Syntax {
    Yaml,
    Json,
}

impl Syntax {
    pub(crate) fn extension(self) -> &'static str {
        match self {
            Self::Yaml => "yaml",
            Self::Json => "json",
        }
    }

    /// One whole document, with a final newline.
    pub(crate) fn render(self, value: &serde_json::Value) -> String {
        match self {
            Self::Yaml => kops_model::yaml::to_string(value).unwrap_or_else(|_| format!("{value}\n")),
            Self::Json => format!("{value:#}\n"),
        }
    }
}

impl Flags {
    pub(crate) fn saves(&self) -> bool {
        self.dir.is_some() || self.archive.is_some()
    }

    pub(crate) fn wants_resources(&self) -> bool {
        self.k8s_resources.unwrap_or_else(|| variable::text("KOPS_TOOLBOX_DUMP_K8S_RESOURCES").is_some())
    }
}

fn pattern(text: &str) -> Result<Regex, String> {
    let regex = Regex::new(text).map_err(|error| error.to_string())?;
    if regex.is_match(b"") { Err("it matches the empty string".into()) } else { Ok(regex) }
}

/// As in kOps, zero or less stands for the default.
fn node_timeout(text: &str) -> Result<Duration, String> {
    let given = duration(text.trim_start_matches('-'))?;
    Ok(if given.is_zero() || text.starts_with('-') { Duration::from_mins(1) } else { given })
}

fn positive(text: &str) -> Result<Duration, String> {
    let limit = duration(text)?;
    if limit.is_zero() { Err("it must be more than zero".into()) } else { Ok(limit) }
}

/// Zero means no limit, and is returned as `u64::MAX`.
fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit.trim_end_matches('B') {
        "" => Some(1),
        "k" | "K" => Some(1000),
        "M" => Some(1_000_000),
        "G" => Some(1_000_000_000),
        "Ki" => Some(1 << 10),
        "Mi" => Some(1 << 20),
        "Gi" => Some(1 << 30),
        _ => None,
    };
    let bytes = scale.zip(number.parse::<u64>().ok()).and_then(|(scale, number)| number.checked_mul(scale));
    bytes
        .map(|bytes| if bytes == 0 { u64::MAX } else { bytes })
        .ok_or_else(|| format!("{text:?} is not a size such as 512Ki or 1Gi"))
}

//! How a flag says what its value completes to.

use clap::builder::ArgExt;

/// Where the candidates for a flag's value come from: `#[arg(add = Complete::Groups)]`.
///
/// A flag without one completes to its possible values, if it lists any.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Complete {
    /// The clusters in the state store.
    Clusters,
    /// The contexts in the kubeconfig.
    Contexts,
    /// The cluster's instance groups.
    Groups,
    /// The cluster's Nodes.
    Nodes,
    /// Files and folders, which the shell lists itself.
    Paths,
    /// A fixed list, for a flag that also accepts other spellings.
    Words(&'static [&'static str]),
}

impl ArgExt for Complete {}

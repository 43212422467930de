//! What keeps a roll from starting.

pub(crate) mod released;

use std::{fmt::Display, str::FromStr};

use serde::{Serialize, Serializer};

pub(crate) use self::released::BlockerKind as ReleasedKind;

/// A kind of [`Blocker`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Kind {
    /// A budget can never allow an eviction.
    Budget,
    /// Nodes that stay are cordoned or tainted, so their group cannot spare another.
    Cordoned,
    /// An etcd member does not serve, or etcd refuses writes.
    Etcd,
    /// A stored etcd manifest could not start on the next instance.
    EtcdManifest,
    /// The cloud is replacing a group's instances by itself.
    InstanceRefresh,
    /// An instance is a load balancer's last healthy backend.
    LastTarget,
    /// A later release left marks that this one cannot read.
    LaterRelease,
    /// A persistent volume has its data on a node that is replaced.
    LocalVolume,
    /// etcd-manager would restore a backup as soon as it elects a leader.
    QueuedRestore,
    /// The roll was taken back, and its group would still launch the same instances.
    RolledBack,
    /// Another roll holds the lock.
    Running,
    /// Something that the replacement needs is suspended in the cloud.
    Suspended,
    /// An instance is protected from termination.
    TerminationProtection,
    /// A pod is under two budgets.
    TwoBudgets,
    /// A backup store has lost the file by which etcd-manager knows that its cluster is not new.
    EtcdControlFiles,
    /// The cloud launches no replacements, and nothing else is proven to.
    Refill,
}

impl Kind {
    /// The kinds that the user may override.
    pub const IGNORABLE: &[Self] = &[
        Self::Budget,
        Self::Cordoned,
        Self::Etcd,
        Self::EtcdControlFiles,
        Self::EtcdManifest,
        Self::InstanceRefresh,
        Self::LastTarget,
        Self::LocalVolume,
        Self::QueuedRestore,
        Self::RolledBack,
        Self::Suspended,
        Self::TwoBudgets,
    ];

    /// Its name in flags and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Budget => "budget",
            Self::Cordoned => "cordoned",
            Self::Etcd => "etcd",
            Self::EtcdControlFiles => "etcd-control-files",
            Self::EtcdManifest => "etcd-manifest",
            Self::InstanceRefresh => "instance-refresh",
            Self::LastTarget => "last-target",
            Self::LaterRelease => "later-release",
            Self::LocalVolume => "local-volume",
            Self::QueuedRestore => "queued-restore",
            Self::Refill => "refill",
            Self::RolledBack => "rolled-back",
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::TerminationProtection => "termination-protection",
            Self::TwoBudgets => "two-budgets",
        }
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::IGNORABLE.iter().copied().find(|kind| kind.name() == text);
        found.ok_or_else(|| format!("{text:?} is no blocker that can be ignored"))
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

/// Something that keeps `--yes` from starting.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Blocker {
    /// Decides which `--ignore-blocker` overrides it.
    pub kind: Kind,
    /// The group, instance or pod that it is about.
    pub name: String,
    /// What is wrong, and the remedy.
    pub message: String,
}

impl Blocker {
    pub(crate) fn new(kind: Kind, name: impl Display, message: String) -> Self {
        Self { kind, name: name.to_string(), message }
    }
}

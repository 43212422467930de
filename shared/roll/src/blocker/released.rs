//! The blocker types of the first release, which cannot get new kinds.
//!
//! They are not in `compat`, because `Policy` and `Plan` have public fields of these types.

use std::str::FromStr;

use serde::{Serialize, Serializer};

use super::Kind;

/// The kinds of blocker of the first release. [`Kind`] has them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockerKind {
    /// A budget can never allow an eviction.
    Budget,
    /// Nodes that stay are cordoned, so their group cannot spare another.
    Cordoned,
    /// An etcd member does not serve.
    Etcd,
    /// A stored etcd manifest could not start on the next instance.
    EtcdManifest,
    /// The cloud is replacing a group's instances by itself.
    InstanceRefresh,
    /// An instance is a load balancer's last healthy target.
    LastTarget,
    /// A later release left marks that this one cannot read.
    LaterRelease,
    /// Another roll holds the lock.
    Running,
    /// A process that the replacement needs is suspended.
    Suspended,
    /// A pod is under two budgets.
    TwoBudgets,
}

impl BlockerKind {
    /// The kinds that an operator may override. The lock and another release's marks are not among them.
    pub const IGNORABLE: [Self; 8] = [
        Self::Budget,
        Self::Cordoned,
        Self::Etcd,
        Self::EtcdManifest,
        Self::InstanceRefresh,
        Self::LastTarget,
        Self::Suspended,
        Self::TwoBudgets,
    ];

    /// Its name in flags and JSON.
    pub fn name(self) -> &'static str {
        Kind::from(self).name()
    }
}

impl FromStr for BlockerKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::IGNORABLE.into_iter().find(|kind| kind.name() == text);
        found.ok_or_else(|| format!("{text:?} is no blocker that can be ignored"))
    }
}

impl Serialize for BlockerKind {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.name())
    }
}

/// A [`Blocker`](super::Blocker) under the nearest kind of the first release.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Blocker {
    /// Its kind.
    pub kind: BlockerKind,
    /// What it is about.
    pub name: String,
    /// What is wrong, and the remedy.
    pub message: String,
}

impl From<BlockerKind> for Kind {
    fn from(kind: BlockerKind) -> Self {
        match kind {
            BlockerKind::Budget => Self::Budget,
            BlockerKind::Cordoned => Self::Cordoned,
            BlockerKind::Etcd => Self::Etcd,
            BlockerKind::EtcdManifest => Self::EtcdManifest,
            BlockerKind::InstanceRefresh => Self::InstanceRefresh,
            BlockerKind::LastTarget => Self::LastTarget,
            BlockerKind::LaterRelease => Self::LaterRelease,
            BlockerKind::Running => Self::Running,
            BlockerKind::Suspended => Self::Suspended,
            BlockerKind::TwoBudgets => Self::TwoBudgets,
        }
    }
}

impl From<&super::Blocker> for Blocker {
    fn from(blocker: &super::Blocker) -> Self {
        let kind = match blocker.kind {
            Kind::Budget => BlockerKind::Budget,
            Kind::Cordoned | Kind::RolledBack => BlockerKind::Cordoned,
            Kind::Etcd | Kind::EtcdControlFiles | Kind::QueuedRestore => BlockerKind::Etcd,
            Kind::EtcdManifest => BlockerKind::EtcdManifest,
            Kind::InstanceRefresh => BlockerKind::InstanceRefresh,
            Kind::LastTarget => BlockerKind::LastTarget,
            Kind::LaterRelease => BlockerKind::LaterRelease,
            Kind::Running => BlockerKind::Running,
            Kind::LocalVolume | Kind::Refill | Kind::Suspended | Kind::TerminationProtection => {
                BlockerKind::Suspended
            }
            Kind::TwoBudgets => BlockerKind::TwoBudgets,
        };
        Self { kind, name: blocker.name.clone(), message: blocker.message.clone() }
    }
}

//! Which Kubernetes versions each kOps supports. A new kOps release starts here.

/// The newest kOps minor that the rules know.
pub(crate) const NEWEST_KOPS: u64 = 37;

/// The first kOps minor that can update the control plane without the workers.
pub const FIRST_KOPS_WITH_RECONCILE: u64 = 31;
/// The first kOps minor that has `kops update cluster --prune`.
pub const FIRST_KOPS_WITH_PRUNE: u64 = 29;

/// The Kubernetes minors that one kOps minor supports, as its release notes give them. The newest
/// Kubernetes that a kOps supports is always its own minor.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Support {
    kops: u64,
    /// The oldest Kubernetes minor that is supported.
    pub(crate) oldest: u64,
    /// The Kubernetes minors from `oldest` up to this one are supported, but deprecated.
    pub(crate) last_deprecated: u64,
}

const SUPPORT: &[Support] = &[
    Support { kops: 20, oldest: 13, last_deprecated: 14 },
    Support { kops: 21, oldest: 15, last_deprecated: 17 },
    Support { kops: 22, oldest: 17, last_deprecated: 18 },
    Support { kops: 23, oldest: 18, last_deprecated: 19 },
    Support { kops: 24, oldest: 19, last_deprecated: 20 },
    Support { kops: 25, oldest: 20, last_deprecated: 21 },
    Support { kops: 26, oldest: 21, last_deprecated: 22 },
    Support { kops: 27, oldest: 22, last_deprecated: 23 },
    Support { kops: 28, oldest: 23, last_deprecated: 24 },
    Support { kops: 29, oldest: 24, last_deprecated: 25 },
    Support { kops: 30, oldest: 25, last_deprecated: 25 },
    Support { kops: 31, oldest: 26, last_deprecated: 26 },
    Support { kops: 32, oldest: 27, last_deprecated: 27 },
    Support { kops: 33, oldest: 28, last_deprecated: 28 },
    Support { kops: 34, oldest: 29, last_deprecated: 29 },
    Support { kops: 35, oldest: 30, last_deprecated: 30 },
    Support { kops: 36, oldest: 31, last_deprecated: 31 },
    Support { kops: 37, oldest: 32, last_deprecated: 32 },
];

/// What a kOps minor supports. The table starts at kOps 1.20.
pub(crate) fn of_kops(kops: u64) -> Option<Support> {
    SUPPORT.iter().copied().find(|support| support.kops == kops)
}

/// The oldest Kubernetes minor that a cluster may have after going from one kOps minor to another.
///
/// Three releases still accept the minor that their notes call removed. A cluster that already runs such a pair
/// works, and may stay on it.
pub(crate) fn oldest_after(from_kops: u64, to_kops: u64) -> Option<u64> {
    let is_still_accepted = from_kops == to_kops && [31, 33, 35].contains(&to_kops);
    Some(of_kops(to_kops)?.oldest - u64::from(is_still_accepted))
}

/// The first kOps minor that no longer supports a Kubernetes minor.
pub(crate) fn first_kops_without(kubernetes: u64) -> Option<u64> {
    SUPPORT.iter().find(|support| support.oldest > kubernetes).map(|support| support.kops)
}

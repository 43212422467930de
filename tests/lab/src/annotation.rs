//! Pod annotations that tell the simulated kubelets how a pod behaves.
//!
//! Put them in a pod template, or patch them on or off a running pod.

/// Milliseconds until the pod is Ready, in place of [`Timing::pod_start`](crate::Timing::pod_start).
pub const START_MS: &str = "lab/start-ms";
/// Milliseconds that it stays Terminating, in place of [`Timing::pod_stop`](crate::Timing::pod_stop).
/// Its grace period is the limit.
pub const STOP_MS: &str = "lab/stop-ms";
/// With any value: the pod runs, but is not Ready.
pub const UNREADY: &str = "lab/unready";
/// Its containers wait with this reason, such as `ImagePullBackOff` or `CrashLoopBackOff`.
pub const WAITING: &str = "lab/waiting";
/// It holds a volume, which stays in the Node's `status.volumesAttached` for this many milliseconds
/// after the pod is gone.
pub const VOLUME_DETACH_MS: &str = "lab/volume-detach-ms";
/// The EBS id of that volume, to match a PersistentVolume. By default, `vol-<pod name>`.
pub const VOLUME_ID: &str = "lab/volume-id";

//! Finds out whether etcd still stores writes, without making one.
//!
//! Each API server renews a Lease every 10 s, and the controller manager and the scheduler every 2 s. If none
//! of these moves while the API answers, etcd refuses writes.

use std::time::Duration;

use futures::future::BoxFuture;
use jiff::Timestamp;
use k8s_openapi::{List, api::coordination::v1::Lease};
use kops_model::{Fault, FaultKind, duration};
use tokio::time::{Instant, sleep};

use crate::{client::Client, error::RequestError, lease::renew_time};

/// A little more than the longest time between two renewals.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(12);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const STEP: &str = "list the Leases in kube-system";

fn is_of_control_plane(lease: &Lease) -> bool {
    let name = lease.metadata.name.as_deref().unwrap_or_default();
    ["apiserver-", "kube-apiserver-", "kube-controller-manager", "kube-scheduler"]
        .iter()
        .any(|it| name.starts_with(it))
}

impl Client {
    /// For how long etcd has stored no write, or `None` if it does store them.
    ///
    /// Clocks may differ, so an old renewal is not enough. It then waits to see that no other follows.
    pub fn time_without_writes(&self) -> BoxFuture<'_, Result<Option<Duration>, Fault>> {
        Box::pin(async {
            let (before, age) = self.renewals().await?;
            if age < RENEWAL_INTERVAL {
                return Ok(None);
            }
            let began = Instant::now();
            while began.elapsed() < RENEWAL_INTERVAL {
                sleep(POLL_INTERVAL).await;
                if self.renewals().await?.0 != before {
                    return Ok(None);
                }
            }
            Ok(Some(age + began.elapsed()))
        })
    }

    /// When each of the control plane's Leases was renewed, and the age of the latest by the API's clock.
    async fn renewals(&self) -> Result<(Vec<Timestamp>, Duration), Fault> {
        let request = self.get_request(STEP, "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases");
        let read = || async {
            let response = self.send(&request).await?;
            Ok::<_, RequestError>((response.date, response.json::<List<Lease>>().await?))
        };
        let (date, leases) = self.retry_read(read).await?;
        let times: Vec<_> =
            leases.items.into_iter().filter(is_of_control_plane).filter_map(renew_time).collect();
        let none = || Fault::new(FaultKind::NotFound, &request.step, "the control plane has none");
        let latest = *times.iter().max().ok_or_else(none)?;
        Ok((times, duration::since(latest, date.unwrap_or_else(Timestamp::now))))
    }
}

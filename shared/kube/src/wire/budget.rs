//! PodDisruptionBudgets as the API sends them.

use std::sync::Arc;

use kops_model::budget::{Budget, BudgetStatus, Selector};
use serde::Deserialize;

use super::{
    common::{Meta, Resource},
    interner::Interner,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireBudget {
    metadata: Meta,
    spec: Spec,
    status: Option<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    selector: Option<Selector>,
    unhealthy_pod_eviction_policy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
    #[serde(flatten)]
    counts: BudgetStatus,
}

impl Resource for WireBudget {
    type Model = Budget;
    type Extra = ();
    const PLURAL: &str = "PodDisruptionBudgets";
    const PATH: &str = "/apis/policy/v1/poddisruptionbudgets";

    fn key(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    fn take_extra(&mut self, _: &Interner) {}

    fn into_model(self, _: &Interner) -> Arc<Budget> {
        let Self { metadata, spec, status } = self;
        Arc::new(Budget {
            namespace: metadata.namespace,
            name: metadata.name,
            selector: spec.selector,
            always_allow_unready: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
            // Counts that were computed for an older spec say nothing about the current one.
            status: status
                .filter(|status| status.observed_generation >= metadata.generation)
                .map(|status| status.counts),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::wire::common::model_from_json;

    #[test]
    fn a_count_of_an_older_spec_does_not_open_a_budget() {
        let open = |observed: i64| {
            let status = json!({"observedGeneration": observed, "disruptionsAllowed": 1});
            model_from_json::<WireBudget>(json!({"metadata": {"generation": 2}, "status": status})).is_open()
        };
        assert!(open(2) && !open(1));
    }
}

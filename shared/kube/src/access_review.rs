//! Asks the API server what we are allowed to do, as `kubectl auth can-i` does.

use futures::future::BoxFuture;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use kops_model::Fault;
use kube::core::params::PostParams;

use crate::{
    client::Client,
    request::{builder_for, json_body},
};

impl Client {
    /// Whether we may do `verb` to `resource`, which may name a subresource: `pods/eviction`.
    pub async fn allowed(
        &self,
        verb: &str,
        group: &str,
        resource: &str,
        namespace: Option<&str>,
        name: Option<&str>,
    ) -> Result<bool, Fault> {
        let step = format!("ask for the right to {verb} {resource}");
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(group.into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            namespace: namespace.map(Into::into),
            name: name.map(Into::into),
            ..Default::default()
        };
        self.review_access(step, attributes).await
    }

    fn review_access(
        &self,
        step: String,
        attributes: ResourceAttributes,
    ) -> BoxFuture<'_, Result<bool, Fault>> {
        Box::pin(async move {
            let spec =
                SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
            let review = SelfSubjectAccessReview { spec, ..Default::default() };
            let request = self.build_request(step, || {
                builder_for::<SelfSubjectAccessReview>(None)
                    .create(&PostParams::default(), json_body(&review)?)
            })?;
            // A review is a POST that changes nothing, so it is retried like a read.
            let reviewed: SelfSubjectAccessReview = self.read_json(&request).await?;
            Ok(reviewed.status.is_some_and(|status| status.allowed))
        })
    }
}

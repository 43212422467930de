//! How to reach a cluster's instances: their addresses, their images' users and the bastion.

use std::collections::BTreeSet;

use futures::{join, try_join};
use kops_model::Fault;

use super::{
    Clients,
    balancer_lookup::purpose,
    client::{Failure, ec2::Query, element::Element},
};
use crate::{Host, Hosts};

pub(super) fn host(instance: &Element, images: &[Element]) -> Option<Host> {
    let roles = instance.tags().filter_map(|(key, _)| key.strip_prefix("k8s.io/role/"));
    let roles: BTreeSet<_> =
        roles.map(|role| if role == "master" { "control-plane" } else { role }).collect();
    let interfaces = instance.items("networkInterfaceSet").filter_map(|it| it.text("association/publicIp"));
    let mut public: Vec<_> = interfaces.map(str::to_owned).collect();
    if public.is_empty() {
        public.extend(instance.text("ipAddress").map(str::to_owned));
    }
    let private = ["ipv6Address", "privateIpAddress"].into_iter().filter_map(|key| instance.text(key));
    Some(Host {
        id: instance.text("instanceId")?.into(),
        roles: roles.into_iter().map(str::to_owned).collect(),
        running: instance.text("instanceState/name") == Some("running"),
        public_addresses: public,
        private_addresses: private.map(str::to_owned).collect(),
        ssh_user: images
            .iter()
            .find(|it| it.text("imageId") == instance.text("imageId"))
            .and_then(usual_user)
            .map(str::to_owned),
    })
}

/// The accounts are those from which the makers publish their images.
fn usual_user(image: &Element) -> Option<&'static str> {
    match image.text("imageOwnerId").unwrap_or_default() {
        "137112412989" | "309956199498" => Some("ec2-user"),
        "136693071363" | "379101102735" => Some("admin"),
        "099720109477" => Some("ubuntu"),
        "075585003325" => Some("core"),
        "792107900819" => Some("rocky"),
        _ => image.text("name")?.to_lowercase().starts_with("centos").then_some("centos"),
    }
}

impl Clients {
    /// The cluster's instances and its bastion's load balancer. Fails only if the instances cannot be listed.
    pub(crate) async fn hosts(&self) -> Result<Hosts, Fault> {
        let machines = async {
            let instances = self.instance_elements().await?;
            let images = self.images_of(&instances).await.unwrap_or_default();
            Ok::<Vec<_>, Failure>(instances.iter().filter_map(|it| host(it, &images)).collect())
        };
        let (machines, bastion_balancer) = try_join!(machines, async { Ok(self.bastion_balancer().await) })?;
        Ok(Hosts { machines, bastion_balancer })
    }

    /// The instances that have not terminated, by id.
    pub(super) async fn instance_elements(&self) -> Result<Vec<Element>, Failure> {
        let purpose = format!("list the instances of {}", self.cluster);
        let found = self.ec2.list_elements(&purpose, &self.live_instances(), "reservationSet").await?;
        let mut all: Vec<_> =
            found.into_iter().filter_map(|it| it.into_items("instancesSet")).flatten().collect();
        all.sort_by(|a, b| a.text("instanceId").cmp(&b.text("instanceId")));
        Ok(all)
    }

    /// The images that `instances` were launched from, by id.
    pub(super) async fn images_of(&self, instances: &[Element]) -> Result<Vec<Element>, Failure> {
        let (purpose, mut images) = (format!("read the images of {}", self.cluster), Vec::new());
        let ids: BTreeSet<_> = instances.iter().filter_map(|it| it.text("imageId")).collect();
        for ids in Vec::from_iter(ids).chunks(200) {
            // A filter, since one deregistered image in a list of ids fails the call.
            let query =
                Query::new("DescribeImages").filter("image-id", ids).with("IncludeDeprecated", "true");
            images.extend(self.ec2.list_elements(&purpose, &query, "imagesSet").await?);
        }
        images.sort_by(|a, b| a.text("imageId").cmp(&b.text("imageId")));
        Ok(images)
    }

    async fn bastion_balancer(&self) -> Option<String> {
        let (current, classic) = join!(self.own_balancers(|_| true), self.own_classic_balancers());
        let current = current.into_iter().flatten().map(|(it, tags)| (it.dns_name, tags));
        let classic = classic.into_iter().flatten().map(|(it, tags)| (it.dns_name, tags));
        current.chain(classic).find(|(_, tags)| purpose(tags) == Some("bastion"))?.0
    }
}

//! The groups whose replacement takes the API down.

use kops_model::{
    Role,
    cloud::Balancer,
    snapshot::{Group, Snapshot},
};

/// Whether the API is down while the instance of `group` is replaced. Further API servers do not help
/// the only control-plane node, since it has etcd.
pub(crate) fn stops_the_api(snapshot: &Snapshot, group: &Group) -> bool {
    match group.role() {
        Role::ControlPlane => desired(snapshot, Role::ControlPlane) <= 1,
        Role::ApiServer => desired(snapshot, Role::ControlPlane) + desired(snapshot, Role::ApiServer) <= 1,
        _ => false,
    }
}

/// Whether the instance of `group` stays in its load balancers to the end, because nothing can stand in
/// for it. That is the only API server, which the drain needs. It is also the only control-plane node if it
/// has a load balancer to itself, as kops-controller has with `dns: none`.
pub(crate) fn has_only_api_server(snapshot: &Snapshot, group: &Group) -> bool {
    let is_its_alone = |balancer: &Balancer| {
        let mut behind = snapshot.groups.iter().filter(|other| other.balancers().contains(balancer));
        behind.all(|other| other.name() == group.name() || other.desired() == 0)
    };
    let has_other_api_servers = group.role() == Role::ControlPlane
        && desired(snapshot, Role::ControlPlane) + desired(snapshot, Role::ApiServer) > 1;
    stops_the_api(snapshot, group) && (!has_other_api_servers || group.balancers().iter().any(is_its_alone))
}

fn desired(snapshot: &Snapshot, role: Role) -> usize {
    snapshot.groups.iter().filter(|group| group.role() == role).map(Group::desired).sum()
}

#[cfg(test)]
mod tests {
    use kops_model::fixture::Example;

    use super::*;

    /// The answers for the first control-plane group, and whether the API server group stops the API.
    fn answers(control_plane: usize, api_servers: usize, has_own_balancer: bool) -> [bool; 3] {
        let mut cluster = Example::default().control_plane(control_plane);
        cluster = cluster.group("api", Role::ApiServer, api_servers);
        let balancer = |name| Balancer::new("load balancer", name, name);
        cluster.pool("api").balancers.push(balancer("api"));
        cluster.pool("cp0").balancers.push(balancer("api"));
        cluster.pool("cp0").balancers.extend(has_own_balancer.then(|| balancer("controller")));
        let snapshot = cluster.snapshot();
        let [api, first, ..] = &snapshot.groups[..] else { panic!("two groups") };
        [
            stops_the_api(&snapshot, first),
            has_only_api_server(&snapshot, first),
            stops_the_api(&snapshot, api),
        ]
    }

    #[test]
    fn the_only_control_plane_node_stays_registered_if_nothing_can_stand_in_for_it() {
        assert_eq!(answers(1, 0, false)[..2], [true, true]);
        assert_eq!(answers(1, 2, true), [true, true, false]);
        assert_eq!(answers(1, 2, false), [true, false, false]);
        assert_eq!(answers(3, 2, true), [false, false, false]);
    }
}

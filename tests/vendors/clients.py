"""Lists the servers of the group `nodes` with a vendor's own client, prints their names, and deletes one.

Usage: clients.py CLOUD NAME
"""

import json
import os
import sys

CLUSTER = "lab.example.test"


def gce(doomed: str) -> list[str]:
    from google.auth import identity_pool
    from googleapiclient import discovery

    project = "lab-project"
    credentials = identity_pool.Credentials.from_file(os.environ["GOOGLE_APPLICATION_CREDENTIALS"])
    endpoint = {"api_endpoint": os.environ["CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE"]}
    compute = discovery.build("compute", "v1", credentials=credentials, client_options=endpoint)
    groups = compute.instanceGroupManagers()
    places = {}
    for zone in ("lab-east1-a", "lab-east1-b", "lab-east1-c"):
        for group in groups.list(project=project, zone=zone).execute().get("items", []):
            place = {"project": project, "zone": zone, "instanceGroupManager": group["name"]}
            listing = groups.listManagedInstances(**place)
            while listing is not None and group["baseInstanceName"] == "nodes":
                members = listing.execute()
                places.update({it["name"]: (place, it["instance"]) for it in members["managedInstances"]})
                listing = groups.listManagedInstances_next(listing, members)
    place, url = places[doomed]
    operation = groups.deleteInstances(**place, body={"instances": [url]}).execute()
    done = compute.zoneOperations().wait(project=project, zone=place["zone"], operation=operation["name"]).execute()
    assert done["status"] == "DONE" and "error" not in done, done
    return list(places)


def openstack(doomed: str) -> list[str]:
    import openstack as sdk

    cloud = sdk.connect(
        auth_type="v3password",
        auth_url=os.environ["OS_AUTH_URL"],
        username=os.environ["OS_USERNAME"],
        password=os.environ["OS_PASSWORD"],
        project_name=os.environ["OS_PROJECT_NAME"],
        user_domain_name="Default",
        project_domain_name="Default",
        region_name=os.environ["OS_REGION_NAME"],
        load_envvars=False,
        load_yaml_config=False,
    )
    servers = {it.name: it for it in cloud.compute.servers() if it.metadata.get("k8s") == CLUSTER}
    assert all(it.status == "ACTIVE" and it.launched_at and not it.is_locked for it in servers.values())
    assert "Linux" in cloud.compute.get_server_console_output(servers[doomed])["output"]
    assert len([it for it in cloud.block_storage.volumes() if it.attachments]) == 2
    (balancer,) = cloud.load_balancer.load_balancers(name=f"api.{CLUSTER}")
    assert [it.floating_ip_address for it in cloud.network.ips(port_id=balancer.vip_port_id)]
    (member,) = cloud.load_balancer.members("api")
    assert cloud.load_balancer.update_member(member, "api", weight=0).weight == 0
    cloud.compute.delete_server(servers[doomed], ignore_missing=False)
    cloud.compute.wait_for_delete(servers[doomed], interval=1, wait=30)
    return [name for name, it in servers.items() if it.metadata["KopsInstanceGroup"] == "nodes"]


def hetzner(doomed: str) -> list[str]:
    from hcloud import Client

    cloud = Client(token=os.environ["HCLOUD_TOKEN"], api_endpoint=os.environ["HCLOUD_ENDPOINT"])
    selector = f"kops.k8s.io/cluster={CLUSTER}"
    servers = {it.name: it for it in cloud.servers.get_all(label_selector=selector)}
    assert all(it.status == "running" and it.created and it.private_net[0].ip for it in servers.values())
    assert len([it for it in cloud.volumes.get_all(label_selector=selector) if it.server]) == 2
    assert cloud.load_balancers.get_by_name(f"api.{CLUSTER}").public_net.ipv4.ip
    assert servers[doomed].shutdown().command == "shutdown_server"
    assert servers[doomed].delete().command == "delete_server"
    return [name for name, it in servers.items() if it.labels["kops.k8s.io/instance-group"] == "nodes"]


if __name__ == "__main__":
    clients = {"gce": gce, "openstack": openstack, "hetzner": hetzner}
    print(json.dumps(sorted(clients[sys.argv[1]](sys.argv[2]))))

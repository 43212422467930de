"""Runs Swift's four servers on loopback, in one process, behind the Keystone of the OS_ variables.

Usage: swift_server.py PORT
"""

import os
import sys
from pathlib import Path

import eventlet
import eventlet.wsgi

eventlet.monkey_patch()


def main() -> None:
    from swift.common import utils

    folder = Path("swift").absolute()
    (folder / "devices/disk").mkdir(parents=True)
    utils.HASH_PATH_SUFFIX = b"lab"

    from keystonemiddleware import auth_token
    from swift.account.server import AccountController
    from swift.common.middleware.keystoneauth import KeystoneAuth
    from swift.common.middleware.listing_formats import ListingFilter
    from swift.common.ring import RingBuilder
    from swift.container.server import ContainerController
    from swift.obj.server import ObjectController
    from swift.proxy.server import Application

    config = {
        "swift_dir": str(folder),
        "devices": str(folder / "devices"),
        "mount_check": "false",
        "fallocate_reserve": "0",
    }
    backends = {"account": AccountController, "container": ContainerController, "object": ObjectController}
    for name, controller in backends.items():
        listener = eventlet.listen(("127.0.0.1", 0))
        ring = RingBuilder(part_power=4, replicas=1, min_part_hours=0)
        device = {"ip": "127.0.0.1", "port": listener.getsockname()[1], "device": "disk"}
        ring.add_dev({**device, "region": 1, "zone": 1, "weight": 1})
        ring.rebalance()
        ring.get_ring().save(str(folder / f"{name}.ring.gz"))
        eventlet.spawn(eventlet.wsgi.server, listener, controller(config))
    login = {
        "auth_type": "password",
        "auth_url": os.environ["OS_AUTH_URL"],
        "www_authenticate_uri": os.environ["OS_AUTH_URL"],
        "username": os.environ["OS_USERNAME"],
        "password": os.environ["OS_PASSWORD"],
        "project_name": os.environ["OS_PROJECT_NAME"],
        "user_domain_name": "Default",
        "project_domain_name": "Default",
        "delay_auth_decision": "true",
    }
    proxy = KeystoneAuth(Application({**config, "account_autocreate": "true"}), {"operator_roles": "admin"})
    pipeline = ListingFilter(auth_token.AuthProtocol(proxy, login), {})
    eventlet.wsgi.server(eventlet.listen(("127.0.0.1", int(sys.argv[1]))), pipeline)


if __name__ == "__main__":
    main()

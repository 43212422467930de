"""Runs the emulator of Cloud Storage, and copies a state store into it or into Swift.

Usage: stores.py emulator PORT | fill-gcs FOLDER | fill-swift FOLDER SWIFT_PORT
"""

import json
import os
import sys
import threading
from pathlib import Path

import requests

BUCKET = "lab-state"


def files(folder: str) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def emulator(port: str) -> None:
    from gcp_storage_emulator.server import create_server

    create_server("127.0.0.1", int(port), in_memory=True, default_bucket=BUCKET).start()
    threading.Event().wait()


def fill_gcs(folder: str) -> None:
    url = f"http://{os.environ['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/{BUCKET}/o"
    for name, content in files(folder).items():
        query, headers = {"uploadType": "media", "name": name}, {"content-type": "application/octet-stream"}
        requests.post(url, params=query, data=content, headers=headers, timeout=30).raise_for_status()


def fill_swift(folder: str, port: str) -> None:
    """Adds Swift to Keystone's catalog, fills it, and prints a new application credential."""
    from keystoneauth1 import session
    from keystoneauth1.identity import v3

    keystone, region = os.environ["OS_AUTH_URL"] + "/v3", os.environ["OS_REGION_NAME"]
    login = v3.Password(
        keystone,
        username=os.environ["OS_USERNAME"],
        password=os.environ["OS_PASSWORD"],
        project_name=os.environ["OS_PROJECT_NAME"],
        user_domain_name="Default",
        project_domain_name="Default",
    )
    client = session.Session(login, timeout=60)
    service = client.post(f"{keystone}/services", json={"service": {"type": "object-store"}}).json()["service"]
    account = f"http://127.0.0.1:{port}/v1/AUTH_{client.get_project_id()}"
    endpoint = {"service_id": service["id"], "interface": "public", "region_id": region, "url": account}
    client.post(f"{keystone}/endpoints", json={"endpoint": endpoint})
    client.put(f"{account}/{BUCKET}")
    for name, content in files(folder).items():
        client.put(f"{account}/{BUCKET}/{name}", data=content)
    url = f"{keystone}/users/{client.get_user_id()}/application_credentials"
    created = client.post(url, json={"application_credential": {"name": "lab"}}).json()
    print(json.dumps(created["application_credential"]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["emulator", port]:
            emulator(port)
        case ["fill-gcs", folder]:
            fill_gcs(folder)
        case ["fill-swift", folder, port]:
            fill_swift(folder, port)
        case _:
            sys.exit(__doc__)

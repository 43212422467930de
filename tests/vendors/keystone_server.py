"""Runs Keystone on loopback, with the user of the OS_ variables and its files in the working directory.

Usage: keystone_server.py PORT
"""

import grp
import os
import pwd
import subprocess
import sys
from pathlib import Path
from wsgiref.simple_server import make_server


def main() -> None:
    port, folder = int(sys.argv.pop()), Path("keystone").absolute()
    folder.mkdir()
    config = folder / "keystone.conf"
    config.write_text(
        f"[database]\nconnection = sqlite:///{folder}/keystone.db\n"
        f"[fernet_tokens]\nkey_repository = {folder}/tokens\n"
        f"[fernet_receipts]\nkey_repository = {folder}/tokens\n"
        "[identity]\npassword_hash_rounds = 4\n"
    )
    owner = [
        f"--keystone-user={pwd.getpwuid(os.getuid()).pw_name}",
        f"--keystone-group={grp.getgrgid(os.getgid()).gr_name}",
    ]
    settings = {
        "username": "OS_USERNAME",
        "password": "OS_PASSWORD",
        "project-name": "OS_PROJECT_NAME",
        "region-id": "OS_REGION_NAME",
    }
    bootstrap = [f"--bootstrap-{flag}={os.environ[variable]}" for flag, variable in settings.items()]
    bootstrap += [f"--bootstrap-{interface}-url=http://127.0.0.1:{port}/v3" for interface in ("public", "internal")]
    manage = [str(Path(sys.executable).with_name("keystone-manage")), f"--config-file={config}"]
    for command in (["db_sync"], ["fernet_setup", *owner], ["bootstrap", *bootstrap]):
        subprocess.run([*manage, *command], check=True)
    os.environ["OS_KEYSTONE_CONFIG_FILES"] = str(config)
    from keystone.wsgi.api import application

    make_server("127.0.0.1", port, application).serve_forever()


if __name__ == "__main__":
    main()

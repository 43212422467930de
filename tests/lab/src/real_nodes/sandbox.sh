#!/bin/sh
# Runs a command in a sandbox. It follows cgroups.sh, and LAB_SCRIPT holds the text of both.
# shellcheck disable=SC2154
set -eu

# Everything but the cgroups belongs to the namespaces, and goes when their first process does.
outside() {
    trap 'interrupted=yes; kill -KILL "${sandbox:-}" 2>/dev/null || true' INT TERM HUP
    LAB_CGROUP=$(create_cgroup "$(own_cgroups)" "kops-lab-$$")
    export LAB_CGROUP
    (
        join_cgroup "$LAB_CGROUP"
        exec setpriv --pdeathsig KILL unshare --mount --net --pid --uts --ipc --fork --kill-child --mount-proc \
            sh -c "$LAB_SCRIPT" sandbox inside "$@"
    ) &
    sandbox=$!
    [ -z "${interrupted:-}" ] || kill -KILL "$sandbox"
    status=0
    wait "$sandbox" || status=$?
    trap '' INT TERM HUP
    remove_cgroup "$LAB_CGROUP"
    [ -z "${interrupted:-}" ] || status=130
    exit "$status"
}

inside() {
    mount -t tmpfs -o size=12g scratch /dev/shm
    export TMPDIR=/dev/shm
    ip() { chroot "$LAB_DISK" ip "$@"; }
    ip link set lo up
    # A bridge without an address of its own changes it whenever a machine comes or goes.
    ip link add "$LAB_BRIDGE" address 02:00:00:00:00:01 type bridge
    ip address add "$LAB_GATEWAY/16" dev "$LAB_BRIDGE"
    ip link set "$LAB_BRIDGE" up
    # These belong to this network namespace. The sandbox routes between pods, as a VPC's route table does.
    echo 1 >/proc/sys/net/ipv4/ip_forward
    for device in all "$LAB_BRIDGE"; do echo 0 >"/proc/sys/net/ipv4/conf/$device/send_redirects"; done
    # The shell stays as the first process, and reaps the orphans.
    "$@"
    exit
}

"$@"

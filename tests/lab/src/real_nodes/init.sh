#!/bin/sh
# The first process of a machine. It stands in for systemd and for kOps' nodeup.
# shellcheck disable=SC1091,SC2154
set -eu

umount --lazy /old
mount --make-rshared /
. /etc/lab/settings
chmod 1777 /tmp /var/tmp
chmod 600 /etc/ssh/host_key

# journald names a process's unit after its cgroup, so `journalctl -u kubelet` works as on a real node.
unit() {
    cgroup=/sys/fs/cgroup/systemd/system.slice/$1.service
    shift
    mkdir -p "$cgroup"
    echo 0 >"$cgroup/cgroup.procs"
    exec systemd-cat "$@"
}

wait_for_socket() {
    tries=0
    until [ -S "$1" ]; do
        tries=$((tries + 1))
        [ "$tries" -lt 600 ] || { echo "gave up waiting for $1" && exit 1; }
        sleep 0.1
    done
}

mkdir -p /var/log/journal /run/sshd
/usr/lib/systemd/systemd-journald &
wait_for_socket /run/systemd/journal/stdout
unit ssh /usr/sbin/sshd -D -e &

PATH=$CONTAINERD:$PATH
unit containerd containerd &
wait_for_socket /run/containerd/containerd.sock
for archive in $IMAGES; do ctr --namespace k8s.io images import --local "$archive"; done

while true; do
    if [ ! -e /run/kubelet.stopped ]; then
        # shellcheck disable=SC2086
        unit kubelet /opt/kubernetes/kubelet $KUBELET_FLAGS &
        echo $! >/run/kubelet.pid
        wait $! || true
    fi
    sleep 1
done

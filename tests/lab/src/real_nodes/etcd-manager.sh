#!/bin/sh
# Stands in for etcd-manager. Like it, this runs the wanted etcd from /opt, and keeps running if it cannot.
# Each member is a cluster of its own, and holds no data of Kubernetes.

case "$*" in
*--cluster-name=main*) client=4001 peer=2380 ;;
*) client=4002 peer=2381 ;;
esac

trap exit TERM
while true; do
    # Init containers copy the program to the first place. An image volume has it in the second.
    PATH=/opt/etcd-v3.5.21:/opt/etcd-v3.5.21/usr/local/bin etcd --data-dir "/rootfs/var/lib/etcd-$client" --log-level error \
        --listen-client-urls "http://127.0.0.1:$client" --advertise-client-urls "http://127.0.0.1:$client" \
        --listen-peer-urls "http://127.0.0.1:$peer" &
    wait
    sleep 2
done

#!/bin/sh
# Makes one machine, and starts its /sbin/lab-init. It follows cgroups.sh, and LAB_SCRIPT holds the text of both.
# It runs in the machine's folder, where `disk` has the files that differ from the common disk, and `var` is /var.
# shellcheck disable=SC2154
set -eu

# The disk's own `ip`, which needs the sandbox's /proc and so cannot run in a chroot.
ip() {
    libraries=$LAB_DISK/usr/lib/x86_64-linux-gnu
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$LAB_DISK/usr/bin/ip" "$@"
}

sandbox_ip() { nsenter --target 1 --net chroot "$LAB_DISK" ip "$@"; }

start() {
    cgroup=$(create_cgroup "$LAB_CGROUP" "$NAME")
    join_cgroup "$cgroup"
    exec unshare --net sh -c "$LAB_SCRIPT" power-on connect
}

connect() {
    ip link set lo up
    ip link add eth0 type veth peer name "$CABLE" netns 1
    sandbox_ip link set "$CABLE" master "$LAB_BRIDGE" up
    sandbox_ip route add "$POD_RANGE" via "$ADDRESS"
    ip address add "$ADDRESS/16" dev eth0
    ip link set eth0 up
    ip route add default via "$LAB_GATEWAY"
    echo 1 >/proc/sys/net/ipv4/ip_forward
    exec unshare --mount --pid --uts --ipc --cgroup --fork --kill-child sh -c "$LAB_SCRIPT" power-on boot
}

boot() {
    mkdir -p work root var/lib var/log var/tmp
    ln -s /run var/run
    mount -t overlay -o "lowerdir=$LAB_DISK,upperdir=disk,workdir=work" disk root
    mkdir -p root/proc root/sys root/dev root/run root/opt/kubernetes root/old
    # containerd keeps overlays in /var, and those cannot lie on another.
    mount --bind var root/var
    mount --bind -o ro "$KUBERNETES" root/opt/kubernetes
    mount -t tmpfs -o mode=755 run root/run
    mount -t sysfs -o ro sysfs root/sys
    mount_cgroups root/sys/fs/cgroup
    mount_proc
    mount_devices
    echo "$NAME" >/proc/sys/kernel/hostname
    cd root
    pivot_root . old
    exec env -i PATH=/usr/sbin:/usr/bin /bin/sh /sbin/lab-init
}

# Only the network's settings belong to the machine. The others are the host's, so they are read-only.
mount_proc() {
    mount -t proc proc root/proc
    mount --bind root/proc/sys root/proc/sys
    mount --bind root/proc/sys/net root/proc/sys/net
    mount -o remount,bind,ro root/proc/sys
    # A kubelet starts only if these have its values, so it is shown files that do.
    mkdir sysctls
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        sysctl=${setting%=*}
        echo "${setting#*=}" >"sysctls/${sysctl##*/}"
        mount --bind "sysctls/${sysctl##*/}" "root/proc/sys/$sysctl"
    done
}

# The machine sees none of the host's disks, and not its kernel log.
mount_devices() {
    mount -t tmpfs -o mode=755 dev root/dev
    cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty root/dev
    mkdir root/dev/pts root/dev/shm
    mount -t devpts -o newinstance,ptmxmode=666 devpts root/dev/pts
    ln -s pts/ptmx root/dev/ptmx
    ln -s null root/dev/kmsg
    ln -s /proc/self/fd root/dev/fd
}

"$@"

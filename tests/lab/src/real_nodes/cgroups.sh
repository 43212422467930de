#!/bin/sh
# Functions for the cgroups of a sandbox and of its machines.

V1_CONTROLLERS='cpu cpuacct cpuset memory devices freezer blkio pids systemd'

# Otherwise mount creates /run/mount on the host.
mount() { command mount --no-mtab "$@"; }

# Prints the folder of this process's cgroup for one controller.
own_cgroup() {
    path=$(awk -F: -v wanted="$1" '$2 ~ "(^|,|=)" wanted "(,|$)" { print $3 }' /proc/self/cgroup)
    # In a container, the mount may show only the container's own cgroup.
    if [ -d "/sys/fs/cgroup/$1$path" ]; then echo "/sys/fs/cgroup/$1$path"; else echo "/sys/fs/cgroup/$1"; fi
}

# Prints a line for each thing that this machine lacks.
missing_cgroups() {
    if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
        echo 'cgroup v1, since cgroup v2 is not supported'
        return
    fi
    for controller in $V1_CONTROLLERS; do
        [ -w "$(own_cgroup "$controller")/cgroup.procs" ] || echo "a writable cgroup for $controller"
    done
}

own_cgroups() {
    for controller in $V1_CONTROLLERS; do own_cgroup "$controller"; done
}

# Creates the child $2 in each of the folders $1, and prints the new folders.
create_cgroup() {
    for parent in $1; do
        mkdir -p "$parent/$2" || return
        for setting in cpuset.cpus cpuset.mems; do
            [ ! -f "$parent/$setting" ] || cat "$parent/$setting" >"$parent/$2/$setting"
        done
        echo "$parent/$2"
    done
}

# Moves this process into the folders that create_cgroup printed.
join_cgroup() {
    for folder in $1; do echo 0 >"$folder/cgroup.procs"; done
}

# Removes those folders. A cgroup stays busy until its killed processes are gone.
remove_cgroup() {
    for folder in $1; do
        tries=0
        while [ -d "$folder" ] && ! find "$folder" -depth -type d -exec rmdir {} + 2>/dev/null; do
            tries=$((tries + 1))
            [ "$tries" -lt 300 ] || { echo "could not remove $folder" >&2 && return 1; }
            sleep 0.1
        done
    done
}

# In a new cgroup namespace, shows that namespace's cgroups, and no others, in the folder $1.
mount_cgroups() {
    mount -t tmpfs -o mode=755 cgroups "$1"
    for controller in $V1_CONTROLLERS; do
        # Controllers that share a hierarchy, as cpu and cpuacct often do, must be mounted together.
        options=$(awk -F: -v wanted="$controller" '$2 ~ "(^|,|=)" wanted "(,|$)" { print $2 }' /proc/self/cgroup)
        [ "$controller" != systemd ] || options="none,$options"
        mkdir "$1/$controller"
        mount -t cgroup -o "$options" cgroup "$1/$controller"
    done
}

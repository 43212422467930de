#!/bin/sh
# Runs on a node, only reads, and sends small things first. frames.rs reads what it prints.
# The caller sets: mark, seconds, limit (bytes, or empty), window (an option of journalctl, or empty) and logs.
# shellcheck disable=SC2154

frame() { printf '\n%s %s\n' "$mark" "$*"; }
# Nothing here is signalled when the connection goes, so each command has its own limit. A missing tool
# ends with 127.
root() { $sudo timeout -k 2 "${within:-$seconds}" "$@"; }

# Each of these prints a first line that says whether the start is there, and reports a status.
whole() { echo whole; "$@"; echo "status $?" >&2; }
ending() { if [ -n "$limit" ]; then whole "$@" | tail -c "$limit"; else whole "$@"; fi; }
cut_file() { root tail -c "$limit" "$1"; echo "status $?" >&2; }

item() {
    frame "$1"
    shift
    said=$("$@" 2>&1 >&3 </dev/null)
    frame said
    printf '%s' "$said"
    frame end
}

# A command that hangs must not cost the logs that come after it.
run() {
    name=$1 within=10
    shift
    item "begin $name" whole root "$@"
    within=
}

journal() {
    name=$1
    shift
    item "journal $name" ending root journalctl --quiet --no-pager ${window:+"$window"} "$@"
}

# Sends the files that find picks, smallest first.
files() {
    root find -H "$@" -type f ! -path '*
*' -printf '%s %p\n' 2>/dev/null | sort -n | while IFS= read -r entry; do
        size=${entry%% *} path=${entry#* }
        case $path in
        *.gz) item "begin $path" ending root gzip -dc "$path" ;;
        *.xz | *.zst | *.bz2 | *.lz4 | *.zip) frame "packed $path" ;;
        *)
            if [ -n "$limit" ] && [ "$size" -gt "$limit" ]; then
                item "begin $path" cut_file "$path"
            else
                item "begin $path" whole root cat "$path"
            fi
            ;;
        esac
    done
}

log_files() {
    set --
    for log in $logs; do set -- "$@" -o -path "/var/log/$log"; done
    shift
    files /var/log \( "$@" \)
}

calico() {
    # nsenter runs the container's own programs as root. Any pod can call a process bird, so only one that
    # already owns the node is entered: root, on the host's network, with every capability.
    bird=$(root pgrep -o -x -u 0 --ns 1 --nslist net bird 2>/dev/null) || return
    root grep -q '^CapEff:.*ffffffff$' "/proc/$bird/status" || return
    run bgp-protocols.log nsenter -t "$bird" -m birdcl -s /var/run/calico/bird.ctl show protocols all
    run bird.cfg nsenter -t "$bird" -m cat /etc/calico/confd/config/bird.cfg
    run bgp-sockets.log ss -tanp '( sport = :179 or dport = :179 )'
    run bgp-conntrack.log conntrack -L -p tcp --dport 179
}

main() {
    set -f
    within=
    frame hello
    sudo='sudo -n'
    if ! sudo -n true 2>/dev/null; then
        # On Debian only root has these folders on its PATH.
        sudo='' PATH=$PATH:/usr/sbin:/sbin
        run sudo sudo -n true
    fi
    files /etc/hosts /var/lib/kubelet/kubelet.conf /proc/modules
    files /etc/containerd \( -name '*.toml' -o -name '*.template' \)
    run ip-routes.log ip route show table all
    run ip-rules.log ip rule list
    run ip-link.log ip -s link
    run netstat.log ss -s
    run sysctls sysctl -a
    run iptables-nat.log iptables -t nat --list-rules
    run iptables-filter.log iptables -t filter --list-rules
    run nftables-ruleset.log nft list ruleset
    calico
    units=$(root systemctl list-units -t service --all --plain --no-legend 2>/dev/null)
    for unit in kops-configuration protokube node-problem-detector docker containerd kubelet; do
        # With no list, systemd is in trouble, and its journal may still be there.
        case $units in '' | *"$unit.service"*) journal "$unit.log" --output=cat -u "$unit.service" ;; esac
    done
    journal kern.log --output=short-precise -k
    log_files
    journal journal.log --output=short-precise
    frame bye
}

main 3>&1 </dev/null

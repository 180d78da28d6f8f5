#!/usr/bin/env bash
# Run a command beside a private Ray cluster: tests/clusters/ray_hosts.sh COMMAND...
# It needs root. The hosts are network namespaces on a bridge that leads nowhere else, and all end
# with the command. "head" has no CPUs for actors, "worker1" and "worker2" have two each, and the
# command runs on a fourth host that has not joined. The others cannot see its working directory.
#   ip netns pids worker1 | xargs kill -9                        loses a node
#   ip link set worker1 down                                     cuts its link
# DELAY_MS delays each packet to and from the workers.
set -euo pipefail

if [[ $$ != 1 ]]; then
    exec unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
mount -t tmpfs none /run
ip link set lo up
ip link add switch type bridge
ip address add 10.99.0.100/24 dev switch
ip link set switch up

export RAY_USAGE_STATS_ENABLED=0 RAY_TMPDIR=/run RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

start() { # The host's name and number, and then Ray's options.
    ip netns add "$1"
    if [[ ${DELAY_MS:-} && $1 != head ]]; then
        # Many kernels lack netem, so a process of ours carries the packets.
        python "$(dirname "$0")/delayed_link.py" "$1" eth0 "$DELAY_MS" &
        until ip link set eth0 netns "$1" 2>/dev/null; do sleep 0.1; done
    else
        ip link add "$1" type veth peer name eth0 netns "$1"
    fi
    ip link set "$1" master switch up
    ip -n "$1" address add "10.99.0.$2/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up
    # Each has its own Ray folder and shared memory, or Ray would take them for one machine.
    env -u PYTHONPATH ip netns exec "$1" unshare --uts sh -c \
        'hostname $0; cd /; for x in /run /dev/shm "$OLDPWD"; do mount -t tmpfs none "$x"; done; "$@"' \
        "$1" ray start --node-ip-address="10.99.0.$2" --object-store-memory=200000000 "${@:3}" >&2
}
start head 1 --head --num-cpus=0 --include-dashboard=false
start worker1 11 --address=10.99.0.1:6379 --num-cpus=2
start worker2 12 --address=10.99.0.1:6379 --num-cpus=2
"$@"

#!/usr/bin/env bash
# Run a command beside a private Slurm of one node: tests/clusters/slurm.sh COMMAND...
# It needs root, and Debian's slurm-wlm, slurmdbd and mariadb-server. Slurm gets a network that has
# only the loopback, and ends with the command.
# Jobs in the partition "urgent" pre-empt those in "normal", the default.
set -euo pipefail

if [[ $$ != 1 ]]; then
    exec unshare --net --uts --cgroup --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
ip link set lo up
hostname localhost
# Slurm resolves no IPv4 name unless the machine has an address besides 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs none /run
mkdir -p /run/munge /run/slurm/{state,spool}

# Mounted again, the cgroups have ours as their root, so jobs stay within our own limits.
# Slurm needs systemd for cgroup v2, so a job has a memory limit only under v1.
limits="TaskPlugin=task/none"
if grep -q :memory: /proc/self/cgroup; then
    mount -t tmpfs none /sys/fs/cgroup
    mkdir /sys/fs/cgroup/memory
    mount -t cgroup -o memory none /sys/fs/cgroup/memory
    printf '%s\n' CgroupPlugin=cgroup/v1 ConstrainRAMSpace=yes >/run/slurm/cgroup.conf
    limits="TaskPlugin=task/cgroup"
fi

export SLURM_CONF=/run/slurm/slurm.conf
cat >$SLURM_CONF <<END
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=/run/slurm/controller.log
SlurmdLogFile=/run/slurm/node.log
AccountingStorageType=accounting_storage/slurmdbd
ProctrackType=proctrack/linuxproc
$limits
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# A requeued job waits until its credential has expired, which takes two minutes by default.
AuthInfo=cred_expire=10
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
END
# submitit asks the accounting database how a job has ended.
install -m 600 /dev/stdin /run/slurm/slurmdbd.conf <<END
DbdHost=localhost
SlurmUser=root
LogFile=/run/slurm/accounting.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
END

await() {
    timeout 60 sh -c "until $1; do sleep 0.5; done" &>/dev/null && return
    tail /run/slurm/*.log >&2
    exit 1
}
stop() {
    kill -9 -1 || true  # In this namespace, that is only what was started here.
    sleep 1
    find /sys/fs/cgroup/memory/slurm_localhost -depth -type d -delete 2>/dev/null || true
}
trap stop EXIT
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
database=(--no-defaults --user=root --datadir=/run/slurm/database)
mariadb-install-db "${database[@]}" &>/run/slurm/database.log
(mariadbd "${database[@]}" --skip-grant-tables --socket=/run/database &>>/run/slurm/database.log &)
await "test -S /run/database"
slurmdbd
await "sacctmgr show cluster"
slurmctld
slurmd -N localhost
await "sinfo --noheader --states=idle --format=%N | grep ."
"$@"

"""Train over the hosts of `ray_hosts.sh`, and lose a worker halfway.

tests/clusters/ray_hosts.sh python -m tests.clusters.ray_run kill recipes/r2d2_curiosity.py seed=10

Arguments: "kill" or "cut", the recipe's script, and its keys. Run it in an empty folder, with full
paths and the checkout on `PYTHONPATH`. It leaves `figures.json` there, and the run in `run`.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

from trl_explore.runs.actors.pool import ActorPool

HEAD = "10.99.0.1:6379"


def processes_on(host):
    return [int(x) for x in subprocess.check_output(["ip", "netns", "pids", host]).split()]


def lose_a_worker(way):
    actors = {
        x.pid for x in psutil.process_iter(["name"]) if x.info["name"].startswith("ray::Actor")
    }
    host = next(x for x in ("worker1", "worker2") if actors & set(processes_on(x)))
    if way == "cut":
        subprocess.run(["ip", "link", "set", host, "down"], check=True)
    for pid in processes_on(host) if way == "kill" else ():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def main(way, script, *keys):
    join = ["ray", "start", f"--address={HEAD}", "--num-cpus=0", "--object-store-memory=200000000"]
    subprocess.run(join, check=True, stdout=subprocess.DEVNULL)
    stock, seen, lost = ActorPool._gather, Counter(), []

    def gather(pool, *arguments, **options):
        rollout = stock(pool, *arguments, **options)
        # The recurrent states make each turn of an actor unlike any other.
        for rows in pool._shares:
            seen[hash(rollout["recurrent_state"][rows.start : rows.stop].numpy().tobytes())] += 1
        if not lost and pool._frames >= pool._total_frames / 2:
            lost.append(lose_a_worker(way))
        return rollout

    sys.argv = [script, *keys, "collector=ray", f"collector.address={HEAD}", "out=run"]
    with mock.patch.object(ActorPool, "_gather", gather):
        runpy.run_path(script, run_name="__main__")
    summary = json.loads(Path("run/summary.json").read_text())
    traffic = psutil.net_io_counters(pernic=True)["switch"]
    figures = {"summary": summary, "turns": len(seen), "repeated_turns": seen.total() - len(seen)}
    figures["bytes_per_frame"] = (traffic.bytes_sent + traffic.bytes_recv) / summary["frames"]
    Path("figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])

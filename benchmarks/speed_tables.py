"""The whole table of each speed benchmark."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import records
from benchmarks.records import markdown


def _race(name: str, device: str) -> str:
    result = records.load(f"speed_{device}/{name}")
    contenders = result["contenders"]
    best = contenders.get("graphed", contenders["compiled"])["ms"]["turn"]
    rows = []
    for label, figures in contenders.items():
        ms = figures["ms"]
        stages = ("turn", "collect", "replay", "update")
        rows.append(
            [
                f"ours, {label}" if "collect" in ms else label.replace(" ", ", "),
                f"{1e3 * result['frames_per_turn'] / ms['turn']:,.0f}",
                f"{ms['turn'] / best:.2f}x",
                *(f"{ms[stage]:.1f}" if stage in ms else "" for stage in stages),
                f"{figures['compile_seconds']:.0f}" if figures.get("compile_seconds") else "",
                f"{figures['peak_mb']:,.0f}" if figures["peak_mb"] else "",
            ]
        )
    header = [
        "",
        "frames/s",
        "time",
        "ms per iteration",
        "collect",
        "replay",
        "update",
    ]
    return markdown([*header, "compile s", "peak MB"], rows)


def least_ms(figures: dict[str, Any]) -> float:
    """Return the time of an iteration's products, convolutions, C++ loops and simulator alone."""
    return figures["arithmetic_ms"] + sum(figures["ms"].get(x, 0) for x in ("simulator", "kernels"))


def recipes(device: str = "cpu") -> str:
    rows = []
    for name, modes in records.load(f"speed_{device}/recipes")["recipes"].items():
        limit = least_ms(modes["compiled"])
        for mode, x in modes.items():
            ms, is_eager = x["ms"], mode == "eager"
            stages = ("turn", "collect", "replay", "update")
            rows.append(
                [
                    f"`{name}`" if is_eager else "",
                    mode,
                    f"{modes['eager']['ms']['turn'] / ms['turn']:.2f}x",
                    *(f"{ms[stage]:.1f}" if ms.get(stage) else "" for stage in stages),
                    f"{ms['turn'] / limit:.1f}x",
                    "" if is_eager else f"{x['compile_seconds']:.0f} ({x['recompiles']:.0f})",
                    f"{x['peak_mb']:,.0f}" if x["peak_mb"] else "",
                ]
            )
    header = [
        "recipe",
        "",
        "speed",
        "ms per iteration",
        "collect",
        "replay",
        "update",
        "time over minimum",
    ]
    return markdown([*header, "compile s (recompiles)", "peak MB"], rows)


def every_bonus(device: str = "cpu") -> str:
    rows, modes = [], ["compiled", "graphed"] if device == "cuda" else ["compiled"]
    for name, x in records.load(f"speed_{device}/every_bonus")["bonuses"].items():
        ms, cells = x["ms"], [""] * (len(modes) + 2)
        if "eager" in ms:
            faster = (f"{ms[mode]:.1f} ({ms['eager'] / ms[mode]:.1f}x)" for mode in modes)
            cells = [f"{ms['eager']:.1f}", *faster, f"{x['compile_seconds']:.0f}"]
        rows.append([f"`{name}`", f"{ms['score']:.1f}", *cells])
    return markdown(["`bonus=`", "scoring, ms", "an eager update, ms", *modes, "compile s"], rows)


def labyrinth(device: str = "cpu") -> str:
    return _race("labyrinth", device)


def atari(device: str = "cpu") -> str:
    return _race("atari", device)


def scan(device: str = "cpu") -> str:
    result = records.load(f"speed_{device}/scan")
    ms, compiled = result["ms"], f"compiled in {result['compile_seconds']:.0f} s"
    names = {"nn.GRU": "`nn.GRU`", "eager": "ours, eager", "compiled": f"ours, {compiled}"}
    rows = [[names[key], f"{ms[key]:.1f}", f"{ms['nn.GRU'] / ms[key]:.2f}x"] for key in ms]
    return markdown(["", "ms", "speed"], rows)


def replay(device: str = "cpu") -> str:
    ms = records.load(f"speed_{device}/replay")["ms"]
    rows = [[size, f"{ms[size]:.2f}", f"{ms[size] / ms['1e5']:.2f}x"] for size in ms]
    return markdown(["steps stored", "ms", "time"], rows)


def saving(device: str = "cpu") -> str:
    result = records.load(f"speed_{device}/saving")
    sizes = [f"{result[key] / 1e9:.2f}" for key in ("file", "peak_before", "peak_after")]
    header = ["GB written", "peak GB before", "peak GB after", "seconds"]
    return markdown(header, [[*sizes, f"{result['seconds']:.0f}"]])


def _against_peers(
    result: dict[str, Any], peer_of: Callable[[str], str], stages: Sequence[str]
) -> str:
    contenders, rows = result["contenders"], []
    for label, figures in contenders.items():
        ms, peer = figures["ms"], peer_of(label)
        digits = 0 if ms["turn"] >= 100 else 1
        rows.append(
            [
                f"ours, {label}" if "compile_seconds" in figures else label,
                f"{1e3 * result['frames_per_turn'] / ms['turn']:,.0f}",
                f"{contenders[peer]['ms']['turn'] / ms['turn']:.2f}x",
                *(f"{ms[x]:.{digits}f}" if x in ms else "" for x in ("turn", *stages)),
                f"{figures['compile_seconds']:.0f}" if figures.get("compile_seconds") else "",
                f"{figures['peak_mb']:,.0f}" if figures["peak_mb"] else "",
            ]
        )
    return markdown(
        ["", "frames/s", "speed", "ms per iteration", *stages, "compile s", "peak MB"], rows
    )


def ppo(device: str = "cpu") -> str:
    return _against_peers(
        records.load(f"speed_{device}/ppo"),
        lambda label: "sb3-contrib, 20-step episodes" if "episodes" in label else "sb3-contrib",
        ("collect", "bonus", "update"),
    )


def bonuses(device: str = "cpu") -> str:
    result, rows = records.load(f"speed_{device}/bonuses"), []
    for seen in ("grids", "pixels"):
        for name, figures in result[seen].items():
            ms = figures["ms"]
            ours = [f"{ms[x]:.0f} ({ms['rllte'] / ms[x]:.2f}x)" for x in ("eager", "compiled")]
            rows.append(
                [seen, name, f"{ms['rllte']:.0f}", *ours, f"{figures['compile_seconds']:.0f}"]
            )
    return markdown(
        ["on", "bonus", "`rllte-core` ms", "ours, eager", "ours, compiled", "compile s"], rows
    )


def encoders(device: str = "cpu") -> str:
    rows = []
    for name, ms in records.load(f"speed_{device}/encoders")["ms"].items():
        ours = [
            f"{ms[x]:.2f} ({ms['loop'] / ms[x]:.1f}x)" if x in ms else ""
            for x in ("eager", "compiled")
        ]
        rows.append([name, f"{ms['loop']:.2f}", *ours])
    return markdown(["", "a loop, ms", "ours, eager", "ours, compiled"], rows)


def dqn(device: str = "cpu") -> str:
    result, peer = records.load(f"speed_{device}/dqn"), "stable-baselines3"
    return _against_peers(result, lambda _: peer, ("collect", "replay", "update"))


def sac(device: str = "cpu") -> str:
    def peer_of(name: str) -> str:
        return "stable-baselines3" + ", wide" * name.endswith("wide")

    result = records.load(f"speed_{device}/sac")
    return _against_peers(result, peer_of, ("collect", "replay", "update"))


def pendulum(device: str = "cpu") -> str:
    return _against_peers(records.load(f"speed_{device}/pendulum"), lambda _: "RLtools", ())


def navix(device: str = "cpu") -> str:
    return _against_peers(records.load(f"speed_{device}/navix"), lambda _: "NAVIX", ())


def emulator(device: str = "cpu") -> str:
    result, stages = records.load(f"speed_{device}/emulator"), ("collect", "simulator", "update")
    return _against_peers(result, lambda _: "the emulator alone", stages)


def overlap(device: str = "cpu") -> str:
    result = records.load(f"speed_{device}/overlap")
    return _against_peers(result, lambda name: name.split(",")[0], ())


def to_a_score(device: str = "cpu") -> str:
    rows = []
    for task, contenders in records.load(f"speed_{device}/to_a_score")["tasks"].items():
        for name, runs in contenders.items():
            seconds = ", ".join(f"{x['seconds']:.0f}" if x["seconds"] else "never" for x in runs)
            start_up = statistics.median(x["start_up"] for x in runs)
            rows.append([task, "ours" if name == "compiled" else name, seconds, f"{start_up:.0f}"])
    return markdown(["task", "", "seconds to the score", "of which start-up"], rows)


def compile_modes() -> str:
    rows = []
    for name, modes in records.load("compile")["parts"].items():
        x, eager = modes["default"], modes["eager"]
        speeds = (f"{modes[mode]['speed_up']:.2f}x" for mode in ("default", "max-autotune"))
        more = (f"{x['compile_seconds']:.0f}", f"{x['difference']:.0e}")
        rows.append([f"`{name}`", f"{eager['ms']:.2f}", *speeds, *more])
    return markdown(
        ["part", "eager ms", "default", "max-autotune", "compile s", "difference"], rows
    )


def minigrid(device: str = "cpu") -> str:
    rows = [
        [task, f"{x['torch']:,.0f}", f"{x['envpool']:,.0f}", f"{x['torch'] / x['envpool']:.2f}x"]
        for task, x in records.load(f"speed_{device}/minigrid")["steps_per_second"].items()
    ]
    return markdown(["task", "torch, steps/s", "EnvPool, steps/s", "speed"], rows)


def ode(device: str = "cpu") -> str:
    contenders = records.load(f"speed_{device}/ode")["contenders"]
    peer = min(x["ms"] for name, x in contenders.items() if name.startswith("torchdiffeq"))
    rows = [
        [
            *(name, x["setting"], f"{x['error']:.1e}", f"{x['ms']:.0f}", f"{peer / x['ms']:.1f}x"),
            f"{x['compile_seconds']:.0f}" if x["compile_seconds"] else "",
        ]
        for name, x in contenders.items()
    ]
    return markdown(["", "setting", "error", "ms", "speed", "compile s"], rows)


def dreamer(device: str = "cpu") -> str:
    result = records.load(f"speed_{device}/dreamer")
    times = {name: x["ms"]["turn"] for name, x in result["contenders"].items() if "sheeprl" in name}
    peer = min(times, key=times.__getitem__)
    return _against_peers(result, lambda _: peer, ("collect", "replay", "sampler", "update"))


def actors(device: str = "cpu") -> str:
    pools, rows = records.load(f"speed_{device}/actors")["pools"], []
    for name, x in pools.items():
        speed = x["frames_per_second"] / pools[f"{name[:-1]}1"]["frames_per_second"]
        costs = (f"{x[key]:.1f}" for key in ("actor_ms_a_turn", "learner_cpu_ms_a_turn"))
        rows.append([*name.split(", "), f"{x['frames_per_second']:,.0f}", f"{speed:.2f}x", *costs])
    header = ["`collector=`", "actors", "frames/s", "speed"]
    table = markdown([*header, "actor ms per iteration", "learner CPU ms per iteration"], rows)
    return f"{table}\n\n{_actors_served(device)}"


def _actors_served(device: str) -> str:
    result = records.load(f"speed_{device}/actors")
    ray, update = result["pools"]["ray, 1"], result["update_ms_a_turn"]
    actor, sending = ray["actor_ms_a_turn"], ray["learner_cpu_ms_a_turn"]
    replay, weights = result["learner_ms_a_turn"] - update, result["weights_bytes"]
    sent = ray["rollout_bytes"] + weights
    rows = [
        ["`A`, an actor's time", f"{actor:.0f} ms"],
        ["`U`, the learner's updates", f"{update:.0f} ms"],
        ["`R`, replay and priorities for them", f"{replay:.0f} ms"],
        ["`B`, bytes sent", f"{sent / 1e6:.1f} MB, of which {weights / 1e6:.1f} are weights"],
        ["`c`, the learner's cost of a byte, through Ray", f"{1e6 * sending / sent:.1f} ns"],
    ]
    for label, cost in (
        ("this learner", update + replay),
        ("a learner 20 times as fast", (update + replay) / 20),
        ("a learner that only sends and receives", 0),
    ):
        rows.append([f"estimated actors for {label}", f"**{actor / (cost + sending):.1f}**"])
    return markdown(["for one iteration of 64 frames", ""], rows)


def long_run(device: str = "cpu") -> str:
    readings = records.load(f"speed_{device}/long_run")["readings"]
    spans = [
        {key: now[key] - then[key] for key in now} for then, now in itertools.pairwise(readings)
    ]
    costs = [x["cpu"] / x["yardsticks"] for x in spans]
    return markdown(
        ["up to frame", *(f"{x['frames'] / 1e6:.2f}M" for x in readings[1:])],
        [
            ["CPU µs per frame", *(f"{1e6 * x['cpu'] / x['frames']:.0f}" for x in spans)],
            ["relative to the reference work", *(f"{x / costs[0]:.2f}x" for x in costs)],
            ["resident MB", *(f"{x['mb']:.0f}" for x in readings[1:])],
        ],
    )


def cold_start() -> str:
    runs, rows = records.load("speed_cpu/cold_start")["runs"], []
    for name, run in runs.items():
        x = run["summary"]
        figures = (run["seconds"] - x["wall_seconds"], x["compile_seconds"], x["frames_per_second"])
        rows.append(
            [
                *(
                    name,
                    f"{run['seconds']:.0f}",
                    f"{run['seconds'] / runs['eager']['seconds']:.2f}",
                ),
                *(f"{y:,.0f}" for y in figures),
                f"{x['eval_length_mean']:.1f}",
            ]
        )
    header = ["", "whole process, s", "over eager", "starting and ending, s", "compile s"]
    return markdown([*header, "frames/s", "steps per episode"], rows)

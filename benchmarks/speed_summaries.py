"""The tables of `docs/speed.md` that sum up several of those in `speed_tables.py`."""

from benchmarks import records
from benchmarks.records import markdown
from benchmarks.speed_tables import least_ms

# A part of `speed.py`, our contender, the peer's name, and its contenders. The best one counts.
_RACES = [
    ("labyrinth", "compiled", "plain PyTorch", "plain", "plain compiled"),
    (
        *("labyrinth", "compiled", "stock TorchRL"),
        *("stock pad", "stock pad compiled", "stock scan", "stock scan compiled"),
    ),
    ("ppo", "compiled, on EnvPool", "sb3-contrib", "sb3-contrib"),
    ("navix", "compiled", "NAVIX", "NAVIX"),
    ("dqn", "compiled, uniform", "Stable-Baselines3", "stable-baselines3"),
    ("dqn", "compiled, uniform, env in the graph", "rejax", "rejax"),
    ("sac", "compiled", "Stable-Baselines3", "stable-baselines3"),
    ("sac", "compiled", "SBX", "SBX"),
    ("sac", "compiled, wide", "Stable-Baselines3, wide", "stable-baselines3, wide"),
    ("sac", "compiled, wide", "SBX, wide", "SBX, wide"),
    ("pendulum", "compiled", "SBX", "SBX"),
    ("pendulum", "compiled", "RLtools", "RLtools", "RLtools, its C++ env"),
    ("dreamer", "compiled", "sheeprl", "sheeprl", "sheeprl, compiled"),
]


def against_peers() -> str:
    rows = []
    for part, own, peer, *settings in _RACES:
        result = records.load(f"speed_cpu/{part}")
        ours = result["contenders"][own]
        theirs = min((result["contenders"][x] for x in settings), key=lambda x: x["ms"]["turn"])
        rates = [1e3 * result["frames_per_turn"] / x["ms"]["turn"] for x in (ours, theirs)]
        rows.append(
            [
                *(f"`{part}`", peer, f"**{rates[0] / rates[1]:.1f}x**"),
                *(f"{x:,.0f}" for x in (*rates, ours["compile_seconds"])),
                *(f"{x['peak_mb']:,.0f}" for x in (ours, theirs)),
            ]
        )
    header = ["part", "peer", "our speed", "our frames/s", "theirs", "our compile s"]
    return markdown([*header, "our peak MB", "theirs"], rows)


def recipes_in_brief() -> str:
    rows = []
    for name, modes in records.load("speed_cpu/recipes")["recipes"].items():
        eager, compiled = modes["eager"]["ms"]["turn"], modes["compiled"]
        speeds = (
            f"{eager / x['ms']['turn']:.2f}x ({x['compile_seconds']:.0f})"
            for x in (modes["torch.compile"], compiled)
        )
        over = compiled["ms"]["turn"] / least_ms(compiled)
        rows.append([f"`{name}`", *speeds, f"{over:.1f}x", f"{compiled['peak_mb']:,.0f}"])
    header = ["recipe", "torch.compile (compile s)", "compiled (compile s)", "over the minimum"]
    return markdown([*header, "peak MB"], rows)


def on_a_gpu() -> str:
    rows = []
    for name, check in records.load("gpu_check_cuda")["checks"].items():
        if times := check.get("ms_per_iteration"):
            gains = (f"{times['eager'] / times[x]:.1f}x" for x in ("compiled", "graphed"))
            rows.append([f"`{name.removeprefix('timings: ')}`", *gains])
    return markdown(["recipe", "compiled, against eager", "also with CUDA graphs"], rows)

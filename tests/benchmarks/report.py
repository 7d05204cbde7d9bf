"""From whole runs to medians, ranges and verdicts. Every ratio is taken within one run."""

from statistics import median

from rich.console import Console
from rich.table import Table

TARGETS = [
    ("shm", "memcpy", 1.35),
    ("shm_cached", "memcpy", 0.2),
    ("network", "zmq", 0.5),
    ("network", "raw_tcp", 1.4),
    ("network_first_window", "zmq", 0.15),
    ("grpc_stream", "zmq", 1.0),
    ("check", "hf_rope_index", 1.0),
    ("ttft_split", "ttft_one_process", 1.05),
    ("ttft_overlapped", "ttft_serial", 0.75),
    ("small_beside_video", "small_idle", 10),
    ("video_first_rows", "video_all_rows", 0.1),
    ("encode_images", "hf_batched", 1.1),
    ("tower_batched", "tower_unbatched", 0.35),
    ("serve_sidecar", "serve_stock", 0.95),
    ("fixed_cost", "fixed_cost_0_1_0", 0.5),
    ("warm_turn", "warm_turn_upload", 0.5),
    ("video_two_encoders", "video_one_encoder", 0.62),
    ("fleet_four", "fleet_one", 0.33),
]
BASELINES = ("memcpy", "raw_tcp", "zmq", "safetensors_tmpfs", "torch_shared")
# A baseline moves eight tensors back to back, so one should take an eighth as long, to this factor.
STRAY = 1.25


def strays(times):
    """The baselines of one run that disagree with their own figure for eight, and by how much."""
    factors = {name: times[name] * 8 / times[f"{name}_x8"] for name in BASELINES if name in times}
    return {name: factor for name, factor in factors.items() if not 1 / STRAY <= factor <= STRAY}


def trusted(times, name):
    """A baseline that strays is taken at the quicker of its two figures, so it cannot flatter."""
    return min(times[name], times[f"{name}_x8"] / 8) if name in strays(times) else times[name]


def summarise(runs):
    medians = {
        kind: {name: median(run[kind][name] for run in runs) for name in figures}
        for kind, figures in runs[0].items()
    }
    times = [run.get("median_ms", {}) for run in runs]
    targets = [
        {"ours": ours, "baseline": baseline, "at_most": bound}
        | {"ratios": [each[ours] / trusted(each, baseline) for each in times]}
        for ours, baseline, bound in TARGETS
        if ours in times[0]
    ]
    return medians | {
        "trusted_ms": {name: median(trusted(each, name) for each in times) for name in times[0]},
        "targets": targets,
        "strays": list(map(strays, times)),
        "runs": runs,
    }


def show(results):
    console, runs = Console(width=100), results["runs"]
    for kind, figures in runs[0].items():
        table = Table("name", kind, "range")
        for name in figures:
            table.add_row(name, *_spread([run[kind][name] for run in runs]))
        console.print(table)
    table = Table("ours", "baseline", "ratio", "range", "at most", "")
    for target in results["targets"]:
        ratios, bound = target["ratios"], target["at_most"]
        verdict = "met" if median(ratios) <= bound else "MISSED"
        table.add_row(target["ours"], target["baseline"], *_spread(ratios), str(bound), verdict)
    console.print(table)
    for number, factors in enumerate(results["strays"], 1):
        for name, factor in factors.items():
            print(
                f"STRAYED: in run {number}, {name} took {factor:.2f} times an eighth of {name}_x8. "
                "Ratios use the quicker of the two."
            )


def _spread(figures):
    return f"{median(figures):,.2f}", f"{min(figures):,.2f} to {max(figures):,.2f}"

"""Runs the benchmark suites, and prints their results as a Markdown table."""

import argparse
import importlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from threadpoolctl import threadpool_info

from benchmarks import peers
from benchmarks.harness import Comparison, Measurement, format_seconds, measure_best_time
from knnkit.kernels.simd import LANES
from knnkit.utils.parallel import get_thread_count

SUITES = (
    "search",
    "shapes",
    "sparse",
    "preprocessing",
    "estimators",
    "process",
    "techniques",
    "selection",
    "metric_learning",
    "evaluation",
    "auto",
    "approximate",
    "cluster",
    "sliders",
)
COLUMNS = ("Case", "knnkit", "Peers, fastest first", "Times faster", "Target", "Answers")


def format_target(target: str, is_met: bool) -> str:
    return target if is_met else f"{target} **missed**"


def run_comparison(comparison: Comparison) -> tuple[list[str], bool]:
    """Time a comparison. Returns its table cells after the title, and whether the results agreed."""
    (comparison.warm_up or comparison.ours)()
    our_seconds, our_result = measure_best_time(comparison.ours)
    peer_seconds = {}
    agreements = {}
    for name, job in comparison.peers.items():
        peer_seconds[name], peer_result = measure_best_time(job)
        if comparison.check_agreement:
            agreements[name] = comparison.check_agreement(our_result, peer_result)
    ranked_peers = sorted(peer_seconds, key=peer_seconds.__getitem__)
    ratio = peer_seconds[ranked_peers[0]] / our_seconds
    target = (
        ""
        if comparison.target is None
        else format_target(f"{comparison.target:g}", ratio >= comparison.target)
    )
    differing_peers = [name for name, agreement in agreements.items() if not agreement]
    notes = [f"{name} {agreement}" for name, agreement in agreements.items() if isinstance(agreement, str)]
    if differing_peers:
        notes = [f"**differ: {', '.join(differing_peers)}**"]
    elif agreements and not notes:
        notes = ["agree"]
    cells = [
        format_seconds(our_seconds),
        ", ".join(f"{name} {format_seconds(peer_seconds[name])}" for name in ranked_peers),
        f"{ratio:.2g}" if ratio < 10 else f"{ratio:.0f}",
        target,
        ", ".join(notes),
    ]
    return cells, not differing_peers


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def run_suites_separately(arguments: argparse.Namespace) -> int:
    """Run each suite in its own process, so that one suite's libraries cannot slow another's peers."""
    options = [f"--only={arguments.only}"]
    if arguments.onedal_python:
        options.append(f"--onedal-python={arguments.onedal_python}")
    exit_statuses = []
    for suite in arguments.suites or SUITES:
        print(f"\n## {suite}\n", flush=True)
        command = [sys.executable, "-m", "benchmarks", arguments.data_directory, suite, *options]
        exit_statuses.append(subprocess.call(command))
    return int(any(exit_statuses))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="holds the data sets that docs/performance.md lists"
    )
    parser.add_argument("suites", nargs="*", choices=SUITES, help="default: all")
    parser.add_argument("--only", default="", help="run the cases whose titles match this regular expression")
    parser.add_argument(
        "--onedal-python",
        type=Path,
        help="the interpreter of an environment with scikit-learn-intelex, which adds oneDAL as a dense peer",
    )
    arguments = parser.parse_args()
    if len(arguments.suites) != 1:
        return run_suites_separately(arguments)
    peers.onedal_python = arguments.onedal_python
    os.environ["KNNKIT_QUIET"] = "1"
    print_row(*COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    all_agree = True
    module = importlib.import_module(f"benchmarks.{arguments.suites[0]}")
    for title, set_up in module.generate_cases(arguments.data_directory):
        if not re.search(arguments.only, title):
            continue
        case = set_up()
        if isinstance(case, Measurement):
            print_row(title, case.value, "", "", format_target(case.target, case.is_met), "")
            continue
        cells, agrees = run_comparison(case)
        all_agree &= agrees
        print_row(title, *cells)
    blas_kernels = sorted({pool["architecture"] for pool in threadpool_info() if "architecture" in pool})
    processor = f"{platform.machine()}, {get_thread_count()} threads, {LANES} lanes"
    print(f"\n{processor}; BLAS: {', '.join(blas_kernels)}.")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())

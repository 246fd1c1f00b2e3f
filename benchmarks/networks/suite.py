"""The suites `networks`, `onnx` and `backend`: float16, at batches of 1 and 32."""

import importlib.util
import statistics

from benchmarks.measure import heading, line, verdict
from benchmarks.networks.front_ends import FrontEnd
from benchmarks.networks.ours import Ours, time_ours
from benchmarks.networks.peers import Peer, time_peers
from benchmarks.networks.workers import CASES, Case

_NEW_SIZE_SECONDS = 0.3

#: Both sides' measurements, by the label of the case.
Rows = dict[str, tuple[Ours, Peer]]


def run(front_end: FrontEnd) -> None:
    """Time both sides, and print the tables."""
    if not importlib.util.find_spec("timm"):
        print("\nThe suite is skipped: it needs timm.")
        return
    ours, peers = time_ours(front_end), time_peers()
    report(ours, peers)
    if failed := [case for case in CASES if case not in ours or case not in peers]:
        raise SystemExit(f"these cases failed: {failed}")


def report(ours: dict[Case, Ours], peers: dict[Case, Peer]) -> None:
    """Print the cases that both sides have."""
    rows = {
        f"{name}, batch {batch}": (own, peers[name, batch])
        for (name, batch), own in ours.items()
        if (name, batch) in peers
    }
    if rows:
        _print_calls(rows)
        _print_first_results(rows)
        _print_new_sizes(rows)


def _print_calls(rows: Rows) -> None:
    heading("Compiled networks (µs)", "launches", "dnnbind", "Inductor", "ratio")
    ratios = []
    for label, (own, peer) in rows.items():
        ratios.append(peer.microseconds / own.microseconds)
        line(label, str(own.launches), own.microseconds, peer.microseconds, ratios[-1])
    verdict("geometric mean", statistics.geometric_mean(ratios), 1.25)
    verdict("worst", min(ratios), 1.0)


def _print_first_results(rows: Rows) -> None:
    title = "From loading to the first result, with the cases sharing the cores (s)"
    heading(title, "cold cache", "warm cache", "Inductor", "cold ratio", "warm ratio")
    ratios = []
    for label, (own, peer) in rows.items():
        seconds = own.cold_cache, own.warm_cache
        ratios.append([peer.compile_seconds / each for each in seconds])
        line(label, *seconds, peer.compile_seconds, *ratios[-1])
    verdict("worst with a cold cache", min(cold for cold, _ in ratios), 2)
    verdict("worst with a warm cache", min(warm for _, warm in ratios), 10)


def _print_new_sizes(rows: Rows) -> None:
    heading("Further first results (s)", "from start", "new batch", "new image", "further")
    worst = 0.0
    for label, (own, _) in rows.items():
        batch, image = own.new_batch, own.new_image_size
        line(label, own.from_start, batch, "-" if image is None else image, own.further_size)
        worst = max(worst, batch, image or 0, own.further_size)
    outcome = "met" if worst <= _NEW_SIZE_SECONDS else "MISSED"
    print(f"  worst new size: {worst:.2f} s, target {_NEW_SIZE_SECONDS} s: {outcome}")

"""Timing whole launches against each other."""

import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

Times = dict[str, list[float]]


def time_in_turn(commands: Mapping[str, Sequence[str]], rounds: int) -> Times:
    """Each round runs every command once, and starts with another, so that drift falls on all alike."""
    names = list(commands)
    times: Times = {name: [] for name in names}
    for name in names:
        _time(commands[name])  # fills the caches
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_time(commands[name]))
    return times


def paired(ours: Sequence[float], theirs: Sequence[float], digits: int = 2) -> str:
    """The median of the rounds' ratios, with their quartiles."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)], method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _time(command: Sequence[str]) -> float:
    start = time.perf_counter()
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600)
    if result.returncode:
        sys.exit(f"{' '.join(command)} ended with status {result.returncode}:\n{result.stderr}")
    return time.perf_counter() - start

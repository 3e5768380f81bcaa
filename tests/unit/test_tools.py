"""`trampoline check` and `trampoline bench`."""

import pytest

from trampoline.tools.bench import summarize


def test_percentiles_are_across_the_ranks_means():
    row = summarize("all_reduce", 60_000, [10, 50, 20, 40, 30], list("abcde"))
    assert [row[key] for key in ("p50_us", "p75_us", "p95_us", "algbw_gbs", "busbw_gbs")] == pytest.approx(
        [30, 40, 48, 2, 3.2]
    )
    assert (row["slowest_rank"], row["slowest_host"]) == (1, "b")

"""Sets of numbers and hosts in their short forms: `0,2-63` and `n[01-03,07]`."""

import itertools
import math
import re
from collections.abc import Iterable

from ..errors import LaunchError

MAX_HOSTS = 1 << 16  # Slurm's own limit for one range

_ITEM = r"(?:[^\[\],\s]|\[[^\[\]]*\])+"


def fold(numbers: Iterable[int], width: int = 0) -> str:
    """0, 1 and 8 are "0-1,8". `width` pads each number with zeros."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [f"{number:0{width}}" for _, number in pairs]
        parts.append(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ",".join(parts)


def unfold(text: str) -> list[int]:
    """Read what `fold` or the kernel wrote: "0-1,8" is 0, 1, 8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [number for low, high in spans for number in range(int(low), int(high or low) + 1)]


def name_ranks(ranks: Iterable[int]) -> str:
    """Gives "rank 3", or "ranks 0-2"."""
    ranks = set(ranks)
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {fold(ranks)}"


def count_of(number: int, noun: str) -> str:
    """Gives "1 node", or "3 nodes"."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def clock(seconds: float) -> str:
    """Gives "0:01:30", or "2 days, 3:00:00"."""
    from datetime import timedelta

    return str(timedelta(seconds=int(seconds)))


def fold_hosts(hosts: Iterable[str]) -> str:
    """Writes hosts as Slurm does: n01, n02 and n07 are "n[01-02,07]"."""
    families: dict[tuple[str, int, str], set[int]] = {}
    parts = set()
    for host in hosts:
        if match := re.fullmatch(r"(.*?)([0-9]{1,18})([^0-9]*)", host):
            families.setdefault((match[1], len(match[2]), match[3]), set()).add(int(match[2]))
        else:
            parts.add(host)
    for (head, width, tail), numbers in families.items():
        middle = fold(numbers, width)
        parts.add(f"{head}[{middle}]{tail}" if len(numbers) > 1 else f"{head}{middle}{tail}")
    return ",".join(sorted(parts))


def unfold_hosts(text: str) -> list[str]:
    """Expand a Slurm node list: "a,r[1-2]n[08-09]" is a, r1n08, r1n09, r2n08, r2n09."""
    try:
        if re.sub(_ITEM, "", text).strip(", \t\r\n") or not re.search(_ITEM, text):
            raise ValueError("it is empty, or a bracket is unmatched")
        hosts: list[str] = []
        for item in re.findall(_ITEM, text):
            pieces = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
            choices = [_bracket(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
            _limit(len(hosts) + math.prod(map(len, choices)))
            hosts += map("".join, itertools.product(*choices))
        return hosts
    except ValueError as error:
        cause = f"cannot read the node list {text[:200]!r}: {error}."
        raise LaunchError(cause, "leave SLURM_STEP_NODELIST as srun sets it", 2) from None


def _bracket(text: str) -> list[str]:
    """Expands what is inside one pair of brackets: "08-09,12" is 08, 09, 12."""
    numbers: list[str] = []
    for span in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", span)
        if not match or (high := int(match[2] or match[1])) < (low := int(match[1])):
            raise ValueError(f"{span[:40]!r} is not a number or a rising range")
        _limit(len(numbers) + high - low + 1)
        numbers += (f"{number:0{len(match[1])}}" for number in range(low, high + 1))
    return numbers


def _limit(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"it names more than {MAX_HOSTS} hosts")


def contains(text: str, number: int) -> bool:
    """Whether `unfold(text)` would have the number."""
    return any(int(low) <= number <= int(high or low) for low, high in re.findall(r"(\d+)(?:-(\d+))?", text))

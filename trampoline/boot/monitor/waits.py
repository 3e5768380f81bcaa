"""From samples of whether a rank waits in a collective to the share of its usual step that it waits."""

from collections import Counter, deque
from dataclasses import dataclass

from ...protocol.messages import WaitShares

_WINDOW_SECONDS, _WINDOW_STEPS = 1.2, 8
_GPU_WINDOW_SECONDS = 2.4  # torch looks at a GPU only ten times a second
_RECENT_WINDOWS = 8
_LONG = 1.5  # times the median; such a step saves a checkpoint or evaluates, and is left out


@dataclass
class _Step:
    """The samples of one training step. Steps that are shorter than a sample merge."""

    samples: int = 0
    seconds: float = 0
    waited: float = 0


class WaitMeter:
    """Gathers samples into steps, and steps into windows. Each window gives one share."""

    def __init__(self) -> None:
        self._step: object = None
        self._steps: list[_Step] = []  # of the open window
        self._whole: Counter[int] = Counter()  # windows, by their share in percent
        self._recent: deque[int] = deque(maxlen=_RECENT_WINDOWS)

    def sample(self, step: object, seconds: float, waited: float, on_gpu: bool = False) -> bool:
        """Adds a sample. `step` is any value that changes with the step. Returns whether a window is complete."""
        is_complete = False
        if step != self._step or not self._steps:
            is_complete = self._close_window(_GPU_WINDOW_SECONDS if on_gpu else _WINDOW_SECONDS)
            self._step = step
            self._steps.append(_Step())
        current = self._steps[-1]
        current.samples += 1
        current.seconds += seconds
        current.waited += waited
        return is_complete

    def shares(self) -> tuple[WaitShares, WaitShares]:
        """The shares over the whole run, and over the last windows."""
        return _quartiles(self._whole), _quartiles(Counter(self._recent))

    def _close_window(self, min_seconds: float) -> bool:
        """Ends the window if its usual steps have lasted long enough. Returns whether it has."""
        if len(self._steps) < _WINDOW_STEPS:
            return False
        median = sorted(step.samples for step in self._steps)[len(self._steps) // 2]
        usual = [step for step in self._steps if step.samples <= _LONG * median]
        seconds = sum(step.seconds for step in usual)
        if seconds < min_seconds:
            return False
        percent = round(100 * sum(step.waited for step in usual) / seconds)
        self._whole[percent] += 1
        self._recent.append(percent)
        self._steps = []
        return True


def _quartiles(windows: Counter[int]) -> WaitShares:
    count, seen, found = windows.total(), 0, list[float]()
    for percent in sorted(windows):
        seen += windows[percent]
        while len(found) < 3 and seen > count * (len(found) + 1) // 4:
            found.append(percent / 100)
    return WaitShares(count, *found)

"""The search for one kernel's schedule: climb from the default, then confirm the best."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from foldry.core.errors import UnsupportedError
from foldry.tuning.report import Trial

Timer: TypeAlias = Callable[[], float]

_SAMPLES = 5
_HOPELESS = 1.5  # this much slower than the best, a trial is neither timed again nor built on
_CONFIRMING_SHARE = 0.2  # of the time
_ROUNDS = range(5, 41)  # the fewest and the most, in confirming
_LEAST_GAIN = 1.03
_LEAST_WINS = 0.8  # the part of the rounds that it must win


class Winner(NamedTuple):
    trial: Trial
    speedup: float


@dataclass
class Search:
    kernel: int
    # Compiles and runs a schedule. Gives its timer, or None if its result is wrong.
    prepare: Callable[[Any], Timer | None]
    neighbours: Callable[[Any], Iterable[Any]]  # valid ones
    on_trial: Callable[[Trial], None]
    clock: Callable[[], float] = time.monotonic
    trials: dict[Any, Trial] = field(default_factory=dict)  # by schedule, the default first
    timers: dict[Any, Timer] = field(default_factory=dict)
    sample_seconds: float = 0.0  # what one call of the default's timer takes

    def climb(self, default: Any, recorded: Any, deadline: float) -> None:
        """Tries the default whatever the time, and leaves enough of it for `confirm`."""
        start = self.clock()
        self._try(default)
        costs = [self.clock() - start]
        confirming = 3 * _ROUNDS.start * self.sample_seconds
        stop = deadline - max(confirming, (deadline - start) * _CONFIRMING_SHARE)
        for schedule in self._candidates(recorded):
            start = self.clock()
            if start + statistics.median_low(costs) > stop:
                return
            self._try(schedule)
            costs.append(self.clock() - start)

    def confirm(self, recorded: Any, deadline: float) -> Winner | None:
        """Times the best and the recorded in turn with the default, so that drift hits them alike.

        The best of many noisy trials is partly the luckiest, so their own times prove nothing.
        """
        if not (ranked := self._ranked()):
            return None
        default = next(iter(self.trials))
        rivals = [s for s in (ranked[0].schedule, recorded) if s in self.timers and s != default]
        times: dict[Any, list[float]] = {schedule: [] for schedule in (default, *rivals)}
        for done in range(_ROUNDS[-1] if rivals else 0):
            if done >= _ROUNDS.start and self.clock() + len(times) * self.sample_seconds > deadline:
                break
            for schedule in list(times)[:: -1 if done % 2 else 1]:
                times[schedule].append(self.timers[schedule]())
        winners = []
        for rival in rivals:
            gains = [a / b for a, b in zip(times[default], times[rival], strict=True)]
            wins = statistics.fmean(gain > 1 for gain in gains)
            if statistics.median(gains) >= _LEAST_GAIN and wins >= _LEAST_WINS:
                winners.append(Winner(self.trials[rival], statistics.median(gains)))
        return max(winners, key=lambda winner: winner.speedup, default=None)

    def _candidates(self, recorded: Any) -> Iterator[Any]:
        """Always an untried neighbour of the best schedule that still has one."""
        if recorded is not None and recorded not in self.trials:
            yield recorded
        steps: dict[Any, Iterator[Any]] = {}
        while True:
            for trial in self._ranked():
                if trial.schedule not in steps:
                    steps[trial.schedule] = iter(self.neighbours(trial.schedule))
                step = next((s for s in steps[trial.schedule] if s not in self.trials), None)
                if step is not None:
                    yield step
                    break
            else:
                return

    def _ranked(self) -> list[Trial]:
        limit = _HOPELESS * self._best_seconds()
        hopeful = (t for t in self.trials.values() if t.seconds and t.seconds < limit)
        return sorted(hopeful, key=lambda trial: trial.seconds or math.inf)

    def _best_seconds(self) -> float:
        return min((t.seconds for t in self.trials.values() if t.seconds), default=math.inf)

    def _try(self, schedule: Any) -> None:
        trial = Trial(self.kernel, schedule, "wrong result")
        try:
            timer = self.prepare(schedule)
        except UnsupportedError:
            trial.outcome, timer = "failed", None
        if timer is not None:
            self._time(trial, timer)
            self.timers[schedule] = timer
        self.trials[schedule] = trial
        self.on_trial(trial)

    def _time(self, trial: Trial, timer: Timer) -> None:
        start, limit = self.clock(), _HOPELESS * self._best_seconds()
        trial.seconds = timer()
        if limit < trial.seconds < 4 * limit:  # one sample can be bad luck, but not that bad
            trial.seconds = min(trial.seconds, timer())
        if trial.seconds > limit:
            trial.outcome = "too slow"
            return
        trial.seconds = min(trial.seconds, *(timer() for _ in range(_SAMPLES - 1)))
        trial.outcome = "timed"
        if not self.trials:
            trial.outcome = "default"
            self.sample_seconds = (self.clock() - start) / _SAMPLES

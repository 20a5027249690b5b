"""The search on a made-up landscape with a made-up clock, so that nothing here is timed."""

import itertools

import pytest

from foldry import UnsupportedError
from foldry.tuning.search import Search


class Landscape:
    """Schedules are the numbers 0 to 9. Compiling one takes a second."""

    def __init__(self, seconds):
        self.seconds, self.now, self.runs = seconds, 0.0, dict.fromkeys(range(10), 0)
        self.search = Search(0, self.prepare, self.neighbours, lambda _: None, lambda: self.now)

    def neighbours(self, n):
        return [step for step in (n + 1, n - 1, n + 2) if 0 <= step < 10]

    def prepare(self, n):
        self.now += 1
        if self.seconds(n, 0) is None:
            return None

        def timer():
            self.runs[n] += 1
            self.now += (seconds := self.seconds(n, self.runs[n]))
            return seconds

        return timer

    def tune(self, deadline=100, recorded=None):
        self.search.climb(3, recorded, deadline)
        winner = self.search.confirm(recorded, deadline)
        return winner and winner.trial.schedule


def test_it_climbs_to_the_best():
    assert Landscape(lambda n, _: 0.01 + abs(n - 8) * 0.002).tune() == 8


@pytest.mark.parametrize("deadline", [2, 3.5, 5, 8])
def test_it_keeps_its_budget(deadline):
    landscape = Landscape(lambda n, _: 0.05 - n * 0.002)
    landscape.tune(deadline)
    assert landscape.now <= deadline
    assert len(landscape.search.trials) >= int(deadline / 2)


def test_with_no_time_it_has_only_the_default():
    landscape = Landscape(lambda n, _: 0.05 - n * 0.002)
    assert landscape.tune(0) is None
    assert [(t.schedule, t.outcome) for t in landscape.search.trials.values()] == [(3, "default")]


def test_slow_ones_are_dropped_early():
    landscape = Landscape(lambda n, _: {3: 0.01, 4: 0.02}.get(n, 0.1))
    assert landscape.tune() is None
    assert {n: runs for n, runs in landscape.runs.items() if runs} == {3: 5, 4: 2, 2: 1, 5: 1}


def test_luck_and_tiny_gains_do_not_win():
    assert Landscape(lambda n, run: 0.005 if (n, run) == (4, 2) else 0.01).tune() is None
    assert Landscape(lambda n, _: 0.0099 if n == 4 else 0.01).tune() is None


def test_a_machine_that_speeds_up_makes_no_winner():
    calls = itertools.count()
    assert Landscape(lambda n, _: 0.01 * 0.99 ** next(calls)).tune() is None


def test_wrong_results_and_failures_never_win():
    def seconds(n, _):
        if n == 5:
            raise UnsupportedError
        return {4: None, 2: 0.008}.get(n, 0.01)

    landscape = Landscape(seconds)
    assert landscape.tune() == 2
    assert [landscape.search.trials[n].outcome for n in (4, 5)] == ["wrong result", "failed"]


def test_a_short_search_keeps_what_a_longer_one_recorded():
    assert Landscape(lambda n, _: 0.005 if n == 9 else 0.01).tune(3, recorded=9) == 9

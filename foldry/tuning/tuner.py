"""`tune`: searches each kernel's schedules on real inputs, and records those that win."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from foldry import pipeline
from foldry.abi.geometry import Geometry
from foldry.compiler.ir.graph import Graph
from foldry.core import trees
from foldry.pipeline import Call, FusedKernel
from foldry.runtime import arrays, dispatch
from foldry.runtime.module import Module
from foldry.runtime.plan import Plan, make_plan
from foldry.runtime.saved import samples
from foldry.schedules import records
from foldry.targets.names import resolve
from foldry.tuning import checking
from foldry.tuning.report import Report, Trial
from foldry.tuning.search import Search, Timer


class TunedModule(Module):
    """A module like any other, with the trials that led to it."""

    def __init__(self, module: Module, tuning: Report) -> None:
        super().__init__(module.program, module.kernels, module.device, module.captured)
        self.tuning = tuning


def tune(
    graph: Graph, /, *args: Any, target: str | None = None, seconds: float = 10.0, **kwargs: Any
) -> TunedModule:
    """`foldry.tune`, for a graph."""
    deadline = deadline_after(seconds)
    leaves, _ = trees.flatten((args, kwargs), arrays.is_leaf)
    on_gpu = any(type(arrays.adopt(x)) is arrays.DeviceArray for x in leaves)
    resolved = resolve(target or ("cuda" if on_gpu else "cpu"))
    module = pipeline.lazy_module(graph, resolved)
    examples = [*module.inputs_of(args, kwargs), *map(arrays.adopt, module.captured)]
    report = tune_calls(graph.interface.name, [(graph, resolved, examples)], deadline)
    module.plan(examples)
    return TunedModule(module, report)


def deadline_after(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a finite number from 0 up, not {seconds}")
    return time.monotonic() + seconds


def tune_calls(name: str, calls: Sequence[Call], deadline: float) -> Report:
    """The graphs share the time by the bytes that they move. Their kernels are numbered in turn."""
    report, sessions = Report(name, calls[0][1]), list[_Session]()
    for call in calls:
        sessions.append(_Session(call, report, first=sum(len(x.kernels) for x in sessions)))
    try:
        for number, session in enumerate(sessions):
            share = (session.total + 1) / sum(each.total + 1 for each in sessions[number:])
            now = time.monotonic()
            session.run(now + (deadline - now) * share)
    finally:
        dispatch.forget_launches()
    if before := sum(session.seconds for session in sessions):
        report.speedup = before / sum(session.seconds / session.speedup for session in sessions)
    return report


class _Session:
    """Tunes a module's kernels one after another. Each trial runs and times the whole module."""

    def __init__(self, call: Call, report: Report, first: int) -> None:
        graph, target, self.examples = call
        module = pipeline.lazy_module(graph, target)
        self.program, self.target, self.report, self.first = module.program, target, report, first
        self.seconds, self.speedup = 0.0, 1.0  # The first is that of the default schedules.
        self.kernels = [kernel for kernel in module.kernels if isinstance(kernel, FusedKernel)]
        self.layouts = list(map(arrays.layout_of, self.examples))
        # Kernels that would share a record are tuned as one. An empty one has no loops.
        self.groups: defaultdict[records.Key, list[int]] = defaultdict(list)
        self.loops: dict[int, Geometry] = {}
        for number, seen in enumerate(samples.geometries(self.program, [self.layouts])):
            for geometry in seen:
                kernel = self.kernels[number]
                default = target.default(kernel.kernel, geometry)
                kernel.pinned = target.tunable(kernel.kernel, geometry, default)
                self.groups[kernel.record_key(geometry)].append(number)
                self.loops[number] = geometry
        plan = self._plan()
        self.traffic = dict(zip(self.loops, (x.traffic for x in plan.launches), strict=True))
        self.expected = self._results(plan)
        self.total = sum(self.traffic.values())

    def run(self, deadline: float) -> None:
        """Each kernel's share of the time follows its bytes. What one leaves goes to the rest."""
        weights = {k: 1 + sum(self.traffic[n] for n in group) for k, group in self.groups.items()}
        start = time.monotonic()
        layout = "tuning {desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        name, total = self.report.name, max(deadline - start, 1e-3)
        with tqdm(desc=name, total=total, bar_format=layout, leave=False, disable=None) as bar:

            def on_trial(trial: Trial) -> None:
                trial.traffic, self.seconds = self.total, self.seconds or trial.seconds or 0.0
                self.report.trials.append(trial)
                times = [t.seconds for t in self.report.trials if t.seconds] or [math.nan]
                bar.n = min(time.monotonic() - start, total)
                bar.set_postfix_str(
                    f"{len(self.report.trials)} trials, best {min(times) * 1e6:.1f} us"
                )

            for key in sorted(weights, key=weights.__getitem__, reverse=True):
                now = time.monotonic()
                if now >= deadline and self.report.trials:
                    break
                share = weights[key] / sum(weights.values())
                self._tune(key, now + (deadline - now) * share, on_trial)
                del weights[key]

    def _tune(self, key: records.Key, deadline: float, on_trial: Callable[[Trial], None]) -> None:
        group = self.groups[key]
        kernel, geometry = self.kernels[group[0]], self.loops[group[0]]
        default = kernel.pinned

        def fit(schedule: Any) -> Any:
            return self.target.tunable(kernel.kernel, geometry, schedule)

        def pin(schedule: Any) -> None:
            for number in group:
                self.kernels[number].pinned = schedule

        def prepare(schedule: Any) -> Timer | None:
            pin(schedule)
            plan = self._plan()
            if schedule == default or all(map(checking.agree, self._results(plan), self.expected)):
                return self.target.timer(self.program, plan, self.examples)
            return None

        search = Search(
            self.first + group[0],
            prepare,
            lambda schedule: map(fit, self.target.neighbours(kernel.kernel, geometry, schedule)),
            on_trial,
        )
        recorded = records.find(key, self.target.preset)
        recorded = recorded and fit(recorded)
        try:
            search.climb(default, recorded, deadline)
        except KeyboardInterrupt:
            self._record(key, search, recorded, deadline=0.0)
            raise
        pin(self._record(key, search, recorded, deadline) or default)

    def _record(self, key: records.Key, search: Search, recorded: Any, deadline: float) -> Any:
        """Keep the schedule that proves faster than the default, and return it."""
        if (winner := search.confirm(recorded, deadline)) is None:
            if recorded in search.trials:  # it has had its chance
                key.path.unlink(missing_ok=True)
            return None
        winner.trial.outcome = "kept"
        self.speedup *= winner.speedup
        about = {
            "function": self.report.name,
            "computes": self.kernels[search.kernel - self.first].summary,
            "speedup": round(winner.speedup, 3),
        }
        records.write(key, winner.trial.schedule, about)
        return winner.trial.schedule

    def _plan(self) -> Plan:
        return make_plan(self.program, self.kernels, self.layouts)

    def _results(self, plan: Plan) -> list[Any]:
        launch = self.target.device.launcher(self.program, plan, self.examples)
        return checking.flat_results(launch(*self.examples))

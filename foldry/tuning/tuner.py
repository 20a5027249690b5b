"""`tune`: searches each kernel's schedules on real inputs, and records those that win."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from foldry import pipeline
from foldry.abi.geometry import Geometry
from foldry.compiler.ir.graph import Graph
from foldry.core import trees
from foldry.pipeline import FusedKernel
from foldry.runtime import arrays, dispatch
from foldry.runtime.module import Module
from foldry.runtime.plan import Plan, make_plan
from foldry.runtime.saved import samples
from foldry.schedules import records
from foldry.targets.names import resolve
from foldry.targets.target import Target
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
    """Search for up to `seconds` for the fastest schedules on these arguments of the graph.

    What wins is recorded, on Ctrl-C too, and every later call with similar sizes on this machine
    uses it. `target` defaults to where the arrays are. The trials are in the result's `tuning`.
    """
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a finite number from 0 up, not {seconds}")
    deadline = time.monotonic() + seconds
    leaves, _ = trees.flatten((args, kwargs), arrays.is_leaf)
    on_gpu = any(type(arrays.adopt(x)) is arrays.DeviceArray for x in leaves)
    resolved = resolve(target or ("cuda" if on_gpu else "cpu"))
    session = _Session(pipeline.lazy_module(graph, resolved), resolved, args, kwargs)
    try:
        session.run(deadline)
    finally:
        dispatch.forget_launches()
    module = TunedModule(pipeline.lazy_module(graph, resolved), session.report)
    make_plan(module.program, module.kernels, session.layouts)
    return module


class _Session:
    """Tunes a module's kernels one after another. Each trial runs and times the whole module."""

    def __init__(
        self, module: Module, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.program, self.target = module.program, target
        self.examples = [*module.inputs_of(args, kwargs), *map(arrays.adopt, module.captured)]
        self.kernels = [kernel for kernel in module.kernels if isinstance(kernel, FusedKernel)]
        self.layouts = list(map(arrays.layout_of, self.examples))
        # Kernels that would share a record are tuned as one. An empty one has no loops.
        self.groups: defaultdict[records.Key, list[int]] = defaultdict(list)
        self.loops: dict[int, Geometry] = {}
        for number, seen in enumerate(samples.geometries(self.program, [self.layouts])):
            for geometry in seen:
                kernel = self.kernels[number]
                kernel.pinned = target.schedule(kernel.kernel, geometry, None)
                self.groups[kernel.record_key(geometry)].append(number)
                self.loops[number] = geometry
        plan = self._plan()
        self.traffic = dict(zip(self.loops, (x.traffic for x in plan.launches), strict=True))
        self.expected = self._results(plan)
        self.report = Report(self.program.interface.name, target, sum(self.traffic.values()))

    def run(self, deadline: float) -> None:
        """Each kernel's share of the time follows its bytes. What one leaves goes to the rest."""
        weights = {k: 1 + sum(self.traffic[n] for n in group) for k, group in self.groups.items()}
        start = time.monotonic()
        layout = "tuning {desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        name, total = self.report.name, max(deadline - start, 1e-3)
        with tqdm(desc=name, total=total, bar_format=layout, leave=False, disable=None) as bar:

            def on_trial(trial: Trial) -> None:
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
            return self.target.schedule(kernel.kernel, geometry, schedule)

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
            group[0],
            prepare,
            lambda schedule: map(fit, self.target.neighbours(kernel.kernel, geometry, schedule)),
            on_trial,
        )
        recorded = records.find(key, self.target.schedule_type)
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
        self.report.speedup *= winner.speedup
        about = {
            "function": self.report.name,
            "computes": self.kernels[search.kernel].summary,
            "speedup": round(winner.speedup, 3),
        }
        records.write(key, winner.trial.schedule, about)
        return winner.trial.schedule

    def _plan(self) -> Plan:
        return make_plan(self.program, self.kernels, self.layouts)

    def _results(self, plan: Plan) -> list[Any]:
        launch = self.target.device.launcher(self.program, plan, self.examples)
        return checking.flat_results(launch(*self.examples))

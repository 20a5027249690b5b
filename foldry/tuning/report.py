"""What the tuner tried, as a table and as a plot."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tabulate import tabulate

from foldry.schedules.schedule import Schedule
from foldry.targets.target import Target

Outcome: TypeAlias = Literal["default", "kept", "timed", "too slow", "wrong result", "failed"]


@dataclass
class Trial:
    kernel: int
    schedule: Any
    outcome: Outcome
    seconds: float | None = None  # of the whole module, with this schedule for that kernel
    traffic: int = 0  # the module's bytes, if each kernel moves each of its operands once


@dataclass
class Report:
    name: str
    target: Target
    trials: list[Trial] = field(default_factory=list)
    speedup: float = 1.0  # from timing the kept schedules in turn with the default ones

    def table(self) -> str:
        """A row for each trial, showing how its schedule differs from the default one."""
        defaults = {t.kernel: t.schedule for t in self.trials if t.outcome == "default"}
        rows = [
            (
                number,
                trial.kernel,
                trial.seconds and trial.seconds * 1e6,
                self._speed(trial),
                trial.outcome,
                changes(defaults[trial.kernel], trial.schedule) or trial.schedule,
            )
            for number, trial in enumerate(self.trials)
        ]
        headers = ("trial", "kernel", "us", "GB/s", "outcome", "schedule")
        verdict = f"{self.speedup:.2f} times as fast as the default"
        if not any(trial.outcome == "kept" for trial in self.trials):
            verdict = "no trial was reliably faster than the default"
        return f"{tabulate(rows, headers, floatfmt='.1f')}\n{self.name}: {verdict}"

    __str__ = table

    def plot(self) -> Any:
        """A matplotlib figure of each trial's GB/s, under the most that memory can deliver."""
        from matplotlib.figure import Figure  # the extra "plot"

        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        marks = {"default": "ks", "timed": "C0o", "too slow": "C7.", "kept": "C2*"}
        for outcome, mark in marks.items():
            shown = {
                n: self._speed(t) or 0 for n, t in enumerate(self.trials) if t.outcome == outcome
            }
            if shown:
                axes.plot(list(shown), list(shown.values()), mark, markersize=9, label=outcome)
        limit = self.target.bandwidth(max((t.traffic for t in self.trials), default=0)) / 1e9
        axes.axhline(limit, color="C3", linestyle="--", label=f"memory limit, {limit:.0f} GB/s")
        axes.set_title(f"{self.name} on {self.target.device.name}", parse_math=False)
        axes.set(xlabel="trial", ylabel="GB/s", ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        figure.legend(loc="outside lower center", ncols=5, frameon=False)
        return figure

    def _speed(self, trial: Trial) -> float | None:
        return trial.traffic / trial.seconds / 1e9 if trial.seconds else None


def changes(default: Schedule, schedule: Schedule) -> str:
    added = [f"+{step}" for step in schedule.steps if step not in default.steps]
    return " ".join(added + [f"-{step}" for step in default.steps if step not in schedule.steps])

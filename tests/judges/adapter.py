"""A pytest plugin that runs NumPy's and SciPy's installed tests on foldry's eager functions.

A test module's imports give it foldry's functions in place of the originals. The libraries
themselves are not patched, so their assertion helpers and foldry's own fallbacks stay honest.

    python tests/judges/adapter.py nanfunctions report.json [pytest's options]
"""

import builtins
import collections
import contextlib
import functools
import importlib.util
import json
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
from suites import DEMANDS_FOR_WARNINGS, SUITES

import foldry


class Overlay(types.ModuleType):
    """A module with some of its attributes, and of its submodules', replaced."""

    def __init__(self, module, swaps):
        self._module, self._swaps = module, swaps

    def __getattr__(self, name):
        path = f"{self._module.__name__}.{name}"
        if path in self._swaps:
            return self._swaps[path]
        return overlaid(getattr(self._module, name), self._swaps)


def overlaid(x, swaps):
    is_module = isinstance(x, types.ModuleType)
    has_swaps = is_module and any(path.startswith(f"{x.__name__}.") for path in swaps)
    return Overlay(x, swaps) if has_swaps else x


@contextlib.contextmanager
def may_warn(*_, **__):
    """Kernels never warn, but the values that such a test goes on to check still count."""
    with warnings.catch_warnings(action="ignore"):
        yield


def assert_may_warn(category, fn=None, *args, **kwargs):
    return may_warn() if fn is None else may_warn()(fn)(*args, **kwargs)


class Counted:
    """A function that counts its calls."""

    def __init__(self, fn, original, name, counter):
        functools.update_wrapper(self, fn, updated=())
        self._original, self._name, self._counter = original, name, counter

    def __call__(self, /, *args, **kwargs):
        self._counter[self._name] += 1
        return self.__wrapped__(*args, **kwargs)

    def __eq__(self, other):
        """An `__array_function__` must be given the original, which a test calls by our name."""
        return other is self or other is self._original

    def __hash__(self):
        return hash(self._original)


class JudgedModule(pytest.Module):
    swaps: dict

    def _getobj(self):
        def swapping_import(*args, **kwargs):
            return overlaid(builtins.__import__(*args, **kwargs), self.swaps)

        spec = importlib.util.spec_from_file_location(self.path.stem, self.path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        module.__builtins__ = vars(builtins) | {"__import__": swapping_import}
        spec.loader.exec_module(module)
        # The tests of statistics reach the array's methods through these three helpers.
        for name in ("mean", "var", "std"):
            if hasattr(module, f"_{name}"):
                setattr(module, f"_{name}", self.swaps[f"numpy.{name}"])
        if hasattr(module, "TestStats"):
            module.TestStats.funcs = [module._mean, module._var, module._std]
        return module


class Judge:
    """Selects a suite's tests, and counts their outcomes and the calls that they make."""

    def __init__(self, suite):
        self.suite = suite
        self.calls, self.fallbacks, self.cases = (collections.Counter() for _ in range(3))
        self.swaps = {path: self._counted(path.rpartition(".")[2]) for path in suite.functions} | {
            "pytest.warns": may_warn,
            "numpy.testing.assert_warns": assert_may_warn,
            # This looks SciPy's own function up, to mark the array libraries that it lacks.
            "scipy._lib._array_api.make_xp_test_case": lambda *_, **__: lambda case: case,
        }

    def _counted(self, name):
        eager = getattr(foldry, name)
        original = eager._in_numpy
        eager._in_numpy = Counted(original, original, name, self.fallbacks)
        return Counted(eager, original, name, self.calls)

    @pytest.fixture
    def xp(self):
        return np

    @pytest.fixture
    def devices(self):
        return ["cpu"]

    def pytest_pycollect_makemodule(self, module_path, parent):
        module = JudgedModule.from_parent(parent, path=module_path)
        module.swaps = self.swaps
        return module

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector, name):
        """Collecting the whole of NumPy's larger files would take longer than judging does."""
        if isinstance(collector, pytest.Module) and not self.suite.may_hold(collector.path, name):
            return []
        return None

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self._is_judged(item)]

    def _is_judged(self, item):
        name = ".".join(filter(None, [item.cls and item.cls.__name__, item.originalname]))
        if not self.suite.holds(item.path, name):
            return False
        if name in DEMANDS_FOR_WARNINGS:
            self.cases["demands warnings"] += 1
        return name not in DEMANDS_FOR_WARNINGS

    def pytest_runtest_logstart(self):
        self._calls_before = self.calls.total()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            is_idle = report.passed and self.calls.total() == self._calls_before
            self.cases["never called foldry" if is_idle else report.outcome] += 1


def main(name, report, *options):
    judge = Judge(SUITES[name])
    alone = ["--noconftest", "--config-file=/dev/null", "-p", "no:cacheprovider", "--assert=plain"]
    quiet = ["-q", "--tb=short", "--disable-warnings"]
    status = pytest.main([*alone, *quiet, *options, *map(str, judge.suite.paths())], [judge])
    counts = {"cases": judge.cases, "calls": judge.calls, "fallbacks": judge.fallbacks}
    Path(report).write_text(json.dumps(counts))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

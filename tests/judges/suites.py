"""Which of NumPy's and SciPy's tests judge which of foldry's functions."""

import importlib.util
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Suite(NamedTuple):
    functions: list[str]  # the originals that foldry's replace
    tests: dict[str, str]  # for each installed file, patterns of `Class.test` or `test`
    least_cases: int  # that call foldry and pass, so that a renamed class is noticed

    def paths(self):
        return [_installed(file) for file in self.tests]

    def _patterns(self, path):
        return next(x for file, x in self.tests.items() if _installed(file) == path).split()

    def may_hold(self, path, outer):
        return any(fnmatchcase(outer, x.partition(".")[0]) for x in self._patterns(path))

    def holds(self, path, name):
        return any(fnmatchcase(name, x) for x in self._patterns(path))


def _installed(file):
    package, _, rest = file.partition("/")
    return Path(importlib.util.find_spec(package).origin).parent / rest


def _numpys(names):
    return [f"numpy.{name}" for name in names.split() if hasattr(np, name)]


SUITES = {
    # These tests compare with the plain reductions, which therefore stay NumPy's.
    "nanfunctions": Suite(
        _numpys("nansum nanprod nanmean nanvar nanstd nanmax nanmin nanargmax nanargmin"),
        {
            "numpy/lib/tests/test_nanfunctions.py": """
                TestSignatureMatch.* TestNanFunctions_MinMax.* TestNanFunctions_ArgminArgmax.*
                TestNanFunctions_NumberTypes.* TestNanFunctions_SumProd.*
                TestNanFunctions_MeanVarStd.* test_memmap_takes_fast_route
            """,
            "numpy/lib/tests/test_regression.py": "TestRegression.test_nan*",
        },
        least_cases=700,
    ),
    "reductions": Suite(
        _numpys(
            "sum prod max min amax amin minmax ptp argmax argmin all any count_nonzero "
            "mean var std average"
        ),
        {
            "numpy/_core/tests/test_multiarray.py": """
                TestArgmaxArgminCommon.* TestArgmax.* TestArgmin.* TestMinMax.* TestStats.*
                TestBool.test_count_nonzero TestBool.test_count_nonzero_unaligned
                TestWritebackIfCopy.test_arg*
            """,
            "numpy/_core/tests/test_numeric.py": """
                TestNonarrayArgs.test_count_nonzero TestNonarrayArgs.test_mean
                TestNonarrayArgs.test_ptp TestNonarrayArgs.test_prod TestNonarrayArgs.test_sum
                TestNonarrayArgs.test_std* TestNonarrayArgs.test_var* TestNonzero.*
                TestStdVar.* TestStdVarComplex.* TestKeepdims.* TestBoolArray.test_all_any
            """,
            "numpy/_core/tests/test_ufunc.py": """
                TestUfunc.test_sum* TestUfunc.test_*_reduction
                TestUfunc.test_reducelike_out_promotes
            """,
            "numpy/_core/tests/test_umath.py": "TestMinMax.*",
            "numpy/_core/tests/test_overrides.py": """
                TestNumPyFunctions.test_sum_* TestNumPyFunctions.test_inspect_sum
            """,
            "numpy/_core/tests/test_memmap.py": "TestMemmap.test_ufunc_return_ndarray",
            "numpy/lib/tests/test_function_base.py": """
                TestAny.* TestAll.* TestAverage.* TestAmax.* TestAmin.* TestPtp.* TestProd.*
            """,
        },
        least_cases=400,
    ),
    "norms": Suite(
        ["numpy.linalg.norm", "numpy.linalg.vector_norm"],
        {
            "numpy/linalg/tests/test_linalg.py": "TestNorm*.* test_vector_norm*",
            "numpy/linalg/tests/test_regression.py": "TestRegression.test_norm_*",
        },
        least_cases=35,
    ),
    "softmax": Suite(
        [f"scipy.special.{name}" for name in ("logsumexp", "softmax", "log_softmax")],
        {"scipy/special/tests/test_logsumexp.py": "Test*.*"},
        least_cases=400,
    ),
}

# These look into the list of warnings that they have recorded, so the adapter cannot waive it.
DEMANDS_FOR_WARNINGS = {
    "TestNanFunctions_MeanVarStd.test_ddof_too_big",
    "TestNanFunctions_MeanVarStd.test_empty",
    "TestNonarrayArgs.test_mean",
    "TestNonarrayArgs.test_std",
    "TestNonarrayArgs.test_var",
    "TestStats.test_ddof_too_big",
    "TestStats.test_empty",
    "TestUfunc.test_sum",
}

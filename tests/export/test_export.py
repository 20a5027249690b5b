import ctypes
import io
import subprocess
from pathlib import Path

import numpy as np
import pieces
import pytest

import foldry
from foldry import Spec, trace
from foldry.export.c import export_c

REDUCTIONS = {
    "mean": lambda x: x.mean(1),
    "sum": lambda x: x.sum(1, dtype=x.dtype),
    "max": lambda x: x.max(1),
    "min": lambda x: x.min(1),
    "prod": lambda x: x.prod(1, dtype=x.dtype),
    "sum_of_squares": lambda x: (x * x).sum(1, dtype=x.dtype),
    "all": lambda x: x.all(1),
}
KERNELS = [(name, dtype) for name in REDUCTIONS for dtype in ("float32", "int32")]
C_TYPES = {"float32": "float", "float64": "double", "int32": "int32_t", "bool": "bool"}
# Along rows, along columns, split, ragged, shorter than a vector, and empty.
SHAPES = [
    (1, 1, 1), (37, 301, 1), (1, 200_003, 1), (1, 2500, 67), (5, 33, 129), (4000, 3, 1),
    (70, 50, 3), (9, 2, 5), (3, 1, 40), (0, 4, 2), (2, 0, 3),
]  # fmt: skip
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def sample(name, dtype, shape, rng):
    if name == "prod":  # mostly ones, so that a long product stays finite and exact
        factors = rng.choice([-1, 2, 3] if dtype == "int32" else [-1, 2, 0.5], shape)
        return np.where(rng.random(shape) * shape[1] < 12, factors, 1).astype(dtype)
    x = rng.integers(-(2**31), 2**31, shape) if dtype == "int32" else rng.standard_normal(shape)
    return np.where(rng.random(shape) * shape[1] < 0.7, 0, x).astype(dtype)


@pytest.fixture
def engine(tool, tmp_path):
    """Runs calls, each a function and its input, in C. Gives the results, or None for a refusal."""

    def run_all(target, calls):
        cross = target == "aarch64"
        compiler = tool("aarch64-linux-gnu-gcc" if cross else "gcc")
        emulator = [tool("qemu-aarch64")] if cross else []
        kernels = list(dict.fromkeys((function, x.dtype) for function, x in calls))
        graphs = [trace(f, Spec(("outer", "axis", "inner"), dtype)) for f, dtype in kernels]
        export_c({f"k{n}": graph for n, graph in enumerate(graphs)}, tmp_path / "reduce.o", target)
        types = [graph.outputs[0].spec.dtype for graph in graphs]
        listed = (f"KERNEL(k{n}, {C_TYPES[dtype.name]})\n" for n, dtype in enumerate(types))
        (tmp_path / "kernels.inc").write_text("".join(listed))
        sources = [Path(__file__).with_name("engine.c"), "reduce.o"]
        link = [compiler, *STRICT, "-I.", *sources, "-static", "-pthread", "-lm", "-oengine"]
        subprocess.run(link, cwd=tmp_path, check=True)

        numbered = [(kernels.index((function, x.dtype)), x) for function, x in calls]
        requests = b"".join(
            np.array([n, *x.shape, threads, x.nbytes]).tobytes() + x.tobytes()
            for n, x in numbered
            for threads in (1, 3)
        )
        output = subprocess.check_output([*emulator, tmp_path / "engine"], input=requests)
        answers = io.BytesIO(output)

        def answer(dtype):
            if np.frombuffer(answers.read(8), np.int64)[0]:
                return None
            shape = np.frombuffer(answers.read(16), np.int64)
            return np.frombuffer(answers.read(shape.prod() * dtype.itemsize), dtype).reshape(shape)

        for n, _ in numbered:
            alone, shared = answer(types[n]), answer(types[n])
            assert alone is shared is None or alone.tobytes() == shared.tobytes()
            yield alone

    return run_all


def test_neon_code_for_halves_positions_and_functions(engine):
    def describe(x):
        wide = x.astype(np.promote_types(x.dtype, np.float32))
        return np.log(np.exp(wide - wide.max(1, keepdims=True)).sum(1)) + wide.argmax(1) % 8

    rng = np.random.default_rng(1)
    inputs = [rng.standard_normal(shape).astype(np.float16) for shape in SHAPES[:-2]]
    inputs[1][5, 7] = np.nan
    for x, result in zip(inputs, engine("aarch64", [(describe, x) for x in inputs]), strict=True):
        np.testing.assert_allclose(result, describe(x.astype(np.float64)), atol=5e-6)


@pytest.mark.parametrize("target", ["cpu", "aarch64"])
def test_an_engine_runs_the_reductions_on_its_own_threads(target, engine):
    rng = np.random.default_rng(0)
    calls = [(name, sample(name, dtype, s, rng)) for name, dtype in KERNELS for s in SHAPES]
    results = engine(target, [(REDUCTIONS[name], x) for name, x in calls])
    for (name, x), result in zip(calls, results, strict=True):
        where = f"{name} of {x.dtype}{x.shape}"
        if x.shape[1] == 0 and name in ("max", "min"):
            assert result is None, where
        elif x.shape[1] == 0 and name == "mean":
            assert result.shape == (2, 3) and np.isnan(result).all(), where
        elif name in ("mean", "sum", "sum_of_squares") and result.dtype.kind == "f":
            wide = x.astype(np.float64)
            error = np.abs(result - REDUCTIONS[name](wide))
            assert (error <= 2e-6 * REDUCTIONS[name](np.abs(wide))).all(), where
        else:
            np.testing.assert_array_equal(result, REDUCTIONS[name](x), where, strict=True)


def test_reversed_axes_keep_their_values_and_positions(engine):
    def total(x):
        return x[::-1, ::-1].sum(1, dtype=x.dtype)

    def last_peak(x):
        return x[:, ::-1, ::-1].argmax(1).astype(np.int32)

    rng = np.random.default_rng(2)
    inputs = [rng.integers(0, 4, shape, np.int32) for shape in SHAPES]
    calls = [(total, x) for x in inputs] + [(last_peak, x) for x in inputs[:-1]]
    for (function, x), result in zip(calls, engine("cpu", calls), strict=True):
        np.testing.assert_array_equal(result, function(x), str(x.shape), strict=True)


@pytest.fixture
def library(tool, tmp_path):
    def build(graphs):
        export_c(graphs, tmp_path / "k.o")
        (tmp_path / "use.c").write_text('#include "k.h"\n#include "k.h"\n')
        link = [tool("gcc"), *STRICT, "-shared", "use.c", "k.o", "-lm", "-Wl,-z,defs", "-ok.so"]
        subprocess.run(link, cwd=tmp_path, check=True)
        return ctypes.CDLL(str(tmp_path / "k.so"))

    return build


def run(library, name, arguments, sizes, threads=3):
    """Takes the shares one after another and backwards, as a busy engine might."""
    sizes = list(map(ctypes.c_int64, sizes))
    workspace = np.full(max(library[f"{name}_workspace_size"](*sizes), 0), 0xFF, np.uint8)
    words = [x.ctypes if isinstance(x, np.ndarray) else x for x in (*arguments, *sizes, workspace)]
    phases = max(library[f"{name}_phases"](*sizes), 1)
    return max(
        library[name](*words, phase, tid, threads)
        for phase in range(phases)
        for tid in reversed(range(threads))
    )


def test_several_kernels_with_numbers_and_captured_arrays(library):
    weights = np.linspace(0, 1, 24, dtype=np.float32)

    def score(x, scale, shift):
        centred = (x - x.mean(0)) * weights * scale
        return np.exp(centred).sum(1) + shift, centred[:, ::-1].argmax(1)

    graph = trace(score, Spec(("n", 24)), 0.5, np.float32(1))
    assert len(foldry.compile(graph).kernels) > 1
    exported = library(graph)
    for n in (2, 77, 9000):
        x = np.random.default_rng(n).standard_normal((n, 24), np.float32)
        outputs = np.empty(n, np.float32), np.empty(n, np.int64)
        numbers = ctypes.c_double(0.25), ctypes.c_float(3)
        assert run(exported, "foldry_score", [x, *numbers, *outputs], [n]) == 0
        expected = score(x.astype(np.float64), 0.25, 3)
        np.testing.assert_allclose(outputs[0], expected[0], rtol=2e-6)
        np.testing.assert_array_equal(outputs[1], expected[1])


def test_failures_come_back_as_the_statuses_in_the_header(library, tmp_path):
    exported = library({"pick": trace(lambda x, i: x[i].max(), Spec((5,)), Spec(("n",), "int64"))})
    x, out = np.arange(5, dtype=np.float32), np.empty((), np.float32)

    def status(indices, threads=1):
        return run(exported, "pick", [x, np.array(indices, int), out], [len(indices)], threads)

    def meaning(status):
        lines = (tmp_path / "k.h").read_text().splitlines()
        return next(line for line in lines if line.startswith(f" *   {status}: "))

    assert status([1, -2, 0], threads=2) == 0 and out == 3
    assert "out of bounds" in meaning(status([1, 5]))
    assert "zero-size" in meaning(status([]))
    assert run(exported, "pick", [x, x, out], [-1]) == 1
    for tid, threads in [(-1, 1), (1, 1), (0, 0)]:
        assert (
            exported.pick(
                x.ctypes, x.ctypes, out.ctypes, ctypes.c_int64(1), x.ctypes, 0, tid, threads
            )
            == 1
        )


def test_static_shapes_and_complex_numbers(library):
    z = np.random.default_rng(0).standard_normal((6, 40, 2)).view(np.complex128)[..., 0]
    out = np.empty(6, np.complex128)
    exported = library({"total": trace(lambda z: z[:, 1:].sum(1), z)})
    assert run(exported, "total", [z, out], []) == 0
    np.testing.assert_allclose(out, z[:, 1:].sum(1), rtol=1e-13)


def test_pieces_are_written_in_their_order(library):
    def build(x):
        y = pieces.recurrence(x)
        y[3] = 0
        return np.concatenate([y, x], 1)

    x, out = pieces.integers((20, 70)), np.empty((20, 140), np.float32)
    assert run(library({"build": trace(build, Spec((20, "n")))}), "build", [x, out], [70]) == 0
    pieces.assert_same(out, build(x))


def test_users_names_stay_text(library, tmp_path):
    def f(tid, int, more):
        return (tid + int + more["*/ #error ??/"]).sum()

    f.__name__ = "f(); */ é"
    spec = Spec(("*/\n#error",))
    exported = library(trace(f, spec, spec, {"*/ #error ??/": spec}))
    ones, out = np.ones(50, np.float32), np.empty((), np.float32)
    assert run(exported, "foldry_f", [ones, ones, ones, out], [50]) == 0 and out == 150


def test_two_exports_link_into_one_program(tool, tmp_path):
    for name in "ab":
        export_c({name: trace(np.sum, Spec((64,)))}, tmp_path / f"{name}.o")
    subprocess.run([tool("gcc"), "-shared", "a.o", "b.o", "-oab.so"], cwd=tmp_path, check=True)
    symbols = subprocess.check_output(
        [tool("nm"), "-gj", "--defined-only", tmp_path / "a.o"], text=True
    )
    assert symbols.split() == ["a", "a_output_shape", "a_phases", "a_workspace_size"]


@pytest.mark.parametrize(
    ("names", "file", "message"),
    [
        (["a b"], "k.o", "cannot be the name of a C function"),
        (["float"], "k.o", "cannot be the name of a C function"),
        *(
            ([name], "k.o", "would replace the C library's function")
            for name in ("fmodf", "exp", "free", "select", "y0", "environ", "atexit", "rsqrtf")
        ),
        (["k", "k_phases"], "k.o", "would be called k_phases"),
        (["k"], "k.h", "must end in .o"),
    ],
)
def test_refusals_write_nothing(names, file, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_c(dict.fromkeys(names, trace(np.sum, Spec((4,)))), tmp_path / file)
    assert not list(tmp_path.iterdir())


def test_a_header_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "k.h").mkdir()
    with pytest.raises(IsADirectoryError, match=r"k\.h"):
        export_c(trace(np.sum, Spec((4,))), tmp_path / "k.o")
    assert not (tmp_path / "k.o").exists()


def test_a_handwritten_header_is_kept(tmp_path):
    (tmp_path / "k.h").write_text("int mine(void);")
    with pytest.raises(FileExistsError, match=r"k\.h"):
        export_c(trace(np.sum, Spec((4,))), tmp_path / "k.o")
    assert (tmp_path / "k.h").read_text() == "int mine(void);" and not (tmp_path / "k.o").exists()

import io
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from foldry import Schedule
from foldry.cli import main
from foldry.schedules import records

pytestmark = pytest.mark.usefixtures("record_folder")

SOURCE = """\
import numpy as np
import foldry

@foldry.jit
def total(x, scale=1.0, axis=1):
    return (x * scale).sum(axis)

def extremes(x):
    return x.min(0), x.max(0)

def broken(x):
    return x.sum(axis=7)

def unsupported(x):
    return np.linalg.eig(x)
"""
X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("k.py").write_text(SOURCE)
    np.save("x.npy", X)


@pytest.fixture
def foldry(capsys):
    def run(line):
        status = main(line.split())
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return out

    return run


def test_compile_and_run_a_function(foldry):
    foldry("compile k.py:total -o m.foldry float32[rows,4] 1.0")
    foldry("run m.foldry x.npy -2 -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), -2 * X.sum(1), strict=True)
    assert foldry("run k.py:total x.npy --constant axis=[0,1]") == "66.0\n"


def test_a_result_can_go_down_a_pipe(foldry):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        with open(writing, "wb"):
            foldry(f"run k.py:total x.npy -o /dev/fd/{writing}")
        np.testing.assert_array_equal(np.load(io.BytesIO(pipe.read())), X.sum(1))


def test_several_results(foldry):
    foldry("run k.py:extremes x.npy -o low.npy -o high")
    foldry("run k.py:extremes x.npy -o both.npz")
    for results in ([np.load("low.npy"), np.load("high")], list(np.load("both.npz").values())):
        np.testing.assert_array_equal(results, [X[0], X[2]])


@pytest.mark.parametrize("stored", [X.astype(">f4"), X.T.copy().T, X.astype(ml_dtypes.bfloat16)])
def test_any_npy_file(foldry, stored):
    np.save("x.npy", stored)
    for _ in range(2):
        foldry("run k.py:extremes x.npy -o low.npy -o high.npy")
    low = np.load("low.npy", mmap_mode="r")
    assert low.tobytes() == stored[0].astype(stored.dtype.newbyteorder("=")).tobytes()


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run k.py:total x.npy -o y.npy",
        "run k.py:total x.npy --constant axis=null -o y.npy",
        "run k.py:extremes x.npy -o y.npz",
        "compile k.py:total x.npy -o m.foldry",
        "compile k.py:total x.npy -o k.o",
        "explain k.py:total x.npy --picture p.png",
        "explain k.py:total x.npy --picture p.svg",
    ],
)
def test_only_foldrys_own_files_are_replaced(foldry, capsys, line):
    if "--picture" in line:
        pytest.importorskip("matplotlib")
    given = contents()
    Path(line.split()[-1]).touch()  # as mktemp leaves it
    foldry(line)
    foldry(line)
    for path in contents().keys() - given.keys():
        own = path.read_bytes()
        with path.open("wb") as file:
            (np.savez if path.suffix == ".npz" else np.save)(file, X.sum(1))
        before = contents()
        assert main(line.split()) == 1 and f"overwrite {path}," in capsys.readouterr().err
        assert contents() == before
        path.write_bytes(own)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile k.py:total x.npy -o x.npy", "the input x.npy"),
        ("run k.py:total own.npy -o own.npy", "the input own.npy"),
        ("run k.py:total own.npy -o soft.npy", "the input own.npy"),
        ("run k.py:total own.npy -o hard.npy", "the input own.npy"),
        ("explain k.py:total own.npy --picture own.npy", "the input own.npy"),
        ("run k.py:extremes x.npy -o a.npy -o here/a.npy", "the output a.npy"),
        ("run k.py:extremes x.npy -o own.npy -o soft.npy", "the output own.npy"),
        ("tune k.py:total x.npy -o m --plot ./m", "the output m"),
        ("run k.py:extremes x.npy -o a.npy -o nowhere/b.npy", "No such file"),
        ("run k.py:extremes x.npy -o a.npy -o here", "Is a directory"),
    ],
)
def test_a_command_that_would_lose_data_changes_nothing(foldry, capsys, line, message):
    foldry("run k.py:total x.npy --constant axis=[] -o own.npy")
    Path("soft.npy").symlink_to("own.npy")
    Path("hard.npy").hardlink_to("own.npy")
    Path("here").symlink_to(".")
    before = contents()
    assert main(line.split()) == 1 and message in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("number", ["-1e-6", "-2.5E+3", "-1.", "-inf"])
@pytest.mark.parametrize("form", ["x.npy {} -o y.npy", "-o y.npy x.npy {}", "x.npy -o y.npy -- {}"])
def test_negative_numbers_are_inputs(foldry, number, form):
    np.save("x.npy", X[1:, :1])
    foldry(f"run k.py:total {form.format(number)}")
    np.testing.assert_array_equal(np.load("y.npy"), X[1:, 0] * float(number))


@pytest.mark.parametrize("size", ["None", "?", "_", "-1"])
def test_unnamed_sizes_are_independent(foldry, size):
    foldry(f"compile k.py:total float32[{size},{size}] -o m.foldry")
    assert foldry("run m.foldry x.npy") == f"{X.sum(1)}\n"


def test_redirected_text_holds_every_value(foldry):
    np.save("x.npy", x := np.random.default_rng(0).random((1500, 1)))
    printed = foldry("run k.py:total x.npy").strip("[]\n").split()
    np.testing.assert_array_equal(np.array(printed, float), x[:, 0])


def test_an_onnx_model(foldry):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 9, opset_import: ["": 18]>
        mean (float[batch, 4] x, int64[1] axes) => (float[batch] y) {
            y = ReduceMean<keepdims = 0>(x, axes)
        }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    foldry("compile m.onnx --constant axes=[1] -o m.foldry")
    foldry("run m.foldry x.npy -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), X.mean(1), strict=True)
    assert "NumPy" in foldry("bench m.onnx --constant axes=[1] --size batch=9 --seconds 0")
    assert "float32[3, 4]" in foldry("explain m.onnx x.npy --constant axes=[1]")


def test_export_for_c(foldry):
    foldry("compile k.py:total float32[3,4] -o total.o --target aarch64 --name row_sum")
    assert "int row_sum(const float *x, float *out," in Path("total.h").read_text()
    machine = int.from_bytes(Path("total.o").read_bytes()[18:20], "little")
    assert machine == 183  # EM_AARCH64


def test_a_picture_does_not_replace_a_program_that_holds_an_export(foldry, capsys):
    foldry("compile k.py:total x.npy -o total.o")
    Path("total.o").rename("engine")
    assert main(["explain", "k.py:total", "x.npy", "--picture", "engine"]) == 1
    assert "overwrite engine" in capsys.readouterr().err


def test_explain(foldry):
    pytest.importorskip("matplotlib")
    out = foldry("explain k.py:extremes float32[n,64] --code --picture p.svg")
    assert "1 kernel" in out and "min + max" in out and "CpuSchedule(" in out and "\tret" in out
    assert all(f"<!-- {label} -->" in Path("p.svg").read_text() for label in ("min", "kernel 0"))


def test_bench(foldry):
    header, _, ours, theirs = foldry("bench k.py:total x.npy --seconds 0").splitlines()
    assert "GB/s" in header and ours.startswith("foldry") and theirs.startswith("NumPy")


def test_tune(foldry):
    pytest.importorskip("matplotlib")
    out = foldry("tune k.py:total float32[n,4] --size n=3 --seconds 0 --plot t.png -o m.foldry")
    assert "default" in out and Path("t.png").read_bytes().startswith(b"\x89PNG")
    assert foldry("run m.foldry x.npy") == f"{X.sum(1)}\n"


def test_clearing_the_cache_spares_tuning_and_other_files(foldry, tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDRY_CACHE_DIR", str(tmp_path / "cache"))
    foldry("run k.py:total x.npy 3 --constant axis=null --target x86:baseline")
    records.write(records.Key("a", "b", "c", "d"), Schedule(), {})
    (notes := records.folder() / "notes.json").write_text("mine")
    assert "kernels: 0" not in foldry("cache info")
    assert "kernels: 0 (0.0 MB)\ntuning records: 1" in foldry("cache clear")
    assert "tuning records: 0" in foldry("cache clear --tuning")
    assert notes.exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.foldry x.npy", "missing.foldry: No such file"),
        ("run cut.foldry x.npy", "cut.foldry is damaged"),
        ("run k.py x.npy", "name the function too"),
        ("run k.py:nothing x.npy", "k.py has no function called nothing"),
        ("run k.py:total", "missing a required argument: 'x'"),
        ("run k.py:total k.py", "k.py is not a .npy file"),
        ("run k.py:total objects.npy", "objects.npy is not a .npy file of numbers"),
        ("run k.py:total float32[3,4]", "needs a .npy file"),
        ("run k.py:extremes x.npy -o y.npy", "there are 2 results"),
        ("run k.py:total x.npy -o nowhere/y.npy", "nowhere/y.npy: No such file"),
        ("run k.py:total x.npy -o y.csv", "cannot write y.csv"),
        ("run k.py:extremes x.npy -o a.npz -o b.npz", "cannot write a.npz"),
        ("compile k.py:total x.npy -o m.onnx", "not a .onnx file"),
        ("explain k.py:total float33[3]", "the type must be one of"),
        ("explain k.py:total float32[-3]", "a whole number or a name"),
        ("explain k.py:broken x.npy", "k.py, line 12: AxisError"),
        ("explain k.py:unsupported x.npy", "line 15"),
        ("compile k.py:total x.npy -o m.foldry --target z80", "unknown target 'z80'"),
        ("compile k.py:total x.npy -o k.h", "ends in .o"),
        ("compile k.py:total x.npy -o k.py", "would overwrite"),
        ("compile cut.foldry -o m.foldry", "compiled already"),
        ("bench k.py:total float32[n,4]", "--size n=1024"),
        ("bench k.py:total float32[3,4] --size m=2", "no input has a size called m"),
    ],
)
def test_errors_take_one_line(line, message, capsys):
    Path("cut.foldry").write_bytes(b"foldry module 1 00\n{")
    np.save("objects.npy", np.array([None]))
    assert main(line.split()) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("foldry: error: ") and err.count("\n") == 1
    assert message in err


@pytest.mark.parametrize(
    "line",
    ["", "fly", "compile k.py:total", "bench k.py:total --size 3", "compile m.onnx -o a -o b"],
)
def test_bad_usage_takes_one_line(line, capsys):
    with pytest.raises(SystemExit) as caught:
        main(line.split())
    assert caught.value.code == 2 and capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("command", ["", "compile", "run", "tune", "explain", "bench", "cache"])
def test_help(command, capsys):
    with pytest.raises(SystemExit) as caught:
        main([*command.split(), "--help"])
    assert caught.value.code == 0 and f"usage: foldry {command}" in capsys.readouterr().out

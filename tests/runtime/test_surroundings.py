"""Full disks, CPU quotas, other operating systems, and a torch that the program never asked for."""

import os

import pytest

import foldry
from foldry.runtime.cpu import cgroups

PLAIN = "import os, sys\nimport numpy as np\nimport foldry\n"


@pytest.mark.parametrize(
    "obstacle",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
        "tempfile.tempdir = os.environ['TMPDIR'] = '/dev/full'",
    ],
    ids=["no file can grow", "no temporary folder"],
)
def test_compiling_needs_no_disk(obstacle, big, python, tmp_path):
    script = f"""
        import resource, tempfile
        {obstacle}
        result = foldry.logsumexp(big[:9000].reshape(3, -1), axis=1)
        print(foldry.cache_info().compiles > 0, result.tobytes().hex())
    """
    expected = foldry.logsumexp(big[:9000].reshape(3, -1), axis=1).tobytes().hex()
    assert python(script, FOLDRY_CACHE_DIR=tmp_path) == f"True {expected}"


def test_a_broken_torch_is_never_imported(python, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    script = """
        print(foldry.sum(np.arange(5)), "tvm" in sys.modules)
        try:
            import torch
        except OSError as error:
            print(error)
    """
    output = python(script, prelude=PLAIN, cwd=tmp_path, FOLDRY_CACHE_DIR=tmp_path)
    assert output == "10 True\nlibcudnn.so.9: cannot open"


def test_tvm_and_torch_work_together_afterwards(python, tmp_path):
    pytest.importorskip("torch")
    script = """
        foldry.sum(np.arange(5))
        assert "tvm" in sys.modules and "torch" not in sys.modules
        import torch, tvm_ffi
        echo = tvm_ffi.convert(lambda x: x)
        assert torch.from_dlpack(echo(torch.arange(3))).tolist() == [0, 1, 2]
        assert echo(tvm_ffi.convert(torch.bfloat16)) == "bfloat16"
        print(type(tvm_ffi.use_torch_stream()).__name__)
    """
    assert python(script, prelude=PLAIN, FOLDRY_CACHE_DIR=tmp_path) == "TorchStreamContext"


def test_an_imported_torch_is_not_asked_for_cuda(python, tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch
        torch.cuda.is_available = lambda: print("asked")
        print(foldry.sum(np.arange(5)), "tvm" in sys.modules)
    """
    assert python(script, prelude=PLAIN, FOLDRY_CACHE_DIR=tmp_path) == "10 True"


@pytest.mark.parametrize(
    ("system", "machine"), [("Darwin", "arm64"), ("Windows", "AMD64"), ("Linux", "ppc64le")]
)
def test_another_system_gets_one_sentence(system, machine, python):
    script = f"""
        import os, platform
        platform.system, platform.machine = lambda: {system!r}, lambda: {machine!r}
        del os.register_at_fork
        try:
            import foldry
        except ImportError as error:
            print(error)
    """
    assert python(script, prelude="") == (
        f"foldry runs only on Linux, on x86-64 or AArch64, and this is {system} on {machine}."
    )


VERSION_1 = {"cpu/a/cpu.cfs_period_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a.slice/b.service", {"a.slice/b.service/cpu.max": "250000 100000\n"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "20000 100000\n"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "c/cpu.max": "100000 100000\n"}, 16),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("3:cpuset:/b\n2:cpu,cpuacct:/a", VERSION_1 | {"cpu/a/cpu.cfs_quota_us": "400000\n"}, 4),
        ("2:cpu:/a", VERSION_1 | {"cpu/a/cpu.cfs_quota_us": "-1\n"}, 16),
        ("2:cpu:/docker/hidden", VERSION_1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        (None, {}, 16),
    ],
)
def test_cpu_quotas(membership, files, expected, monkeypatch, tmp_path):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.delenv("FOLDRY_NUM_THREADS", raising=False)
    assert foldry.runtime.cpu.threads._default() == expected

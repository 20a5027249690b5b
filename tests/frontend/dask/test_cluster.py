"""Two worker processes on this machine, with less memory between them than the data needs."""

import os

import numpy as np
import pytest

import foldry

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

ROWS, COLUMNS = 2000, 1000  # of a chunk: 16 MB
MEMORY_LIMIT = 900_000_000

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module")
def client():
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=MEMORY_LIMIT,
        host="127.0.0.1",
        dashboard_address=None,
        # TVM imports torch if it can, which would take much of the memory that the chunks need.
        preload=['import sys; sys.modules["torch"] = None\n'],
    ) as cluster:
        with distributed.Client(cluster) as client:
            yield client


def staircase(steps, on_read=lambda step: None):
    """Every element of chunk number k is k."""

    def make(block_id=None):
        on_read(block_id[0])
        return np.full((ROWS, COLUMNS), float(block_id[0]))

    return da.map_blocks(make, chunks=((ROWS,) * steps, (COLUMNS,)), meta=np.empty((0, 0)))


def check_statistics(x):
    steps = np.arange(x.numblocks[0], dtype=float)
    statistics = foldry.jit(lambda x: (x.var(0), x.argmax(0), foldry.logsumexp(x, 0)))
    variance, place, log_total = dask.compute(*statistics(x))
    np.testing.assert_allclose(variance, steps.var(), rtol=1e-12)
    np.testing.assert_array_equal(place, len(x) - ROWS)
    np.testing.assert_allclose(log_total, np.logaddexp.reduce(steps) + np.log(ROWS), rtol=1e-12)


def test_more_data_than_memory(client):
    x = staircase(120)
    assert x.nbytes > 2 * MEMORY_LIMIT
    workers = set(client.nthreads())
    check_statistics(x)
    assert set(client.nthreads()) == workers  # none was restarted for its use of memory
    spills = client.run(lambda dask_worker: dict(dask_worker.data.cumulative_metrics))
    spilled = sum(metrics.get(("disk-write", "bytes"), 0) for metrics in spills.values())
    assert spilled < x.nbytes / 10  # no chunk waits, on disk, for a second pass


def test_a_worker_dies_on_the_way(client, tmp_path):
    died = tmp_path / "died"

    def die_once(step):
        if step == 9 and not died.exists():
            died.touch()
            os._exit(1)

    check_statistics(staircase(16, die_once))
    assert died.exists()

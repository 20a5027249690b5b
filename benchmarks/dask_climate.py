"""Mean, deviation, minimum and maximum over time of a chunked float32 cube with gaps.

foldry beside Dask's own reductions, on the threaded scheduler, with the chunks held in memory.
"""

import timeit
import warnings
from typing import Any

import dask
import dask.array as da
import numpy as np

import foldry

SHAPE = (2920, 180, 360)
CHUNKINGS = [(365, 180, 360), (730, 90, 180), (73, 180, 360)]


def climate(x: Any) -> tuple[Any, ...]:
    return np.nanmean(x, 0), np.nanstd(x, 0), np.nanmin(x, 0), np.nanmax(x, 0)


def main() -> None:
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about cells that are all NaN
    cube = np.random.default_rng(0).random(SHAPE, np.float32)
    gaps = cube < 0.02
    cube += 288
    cube[gaps] = cube[:, :10] = np.nan
    print(f"{SHAPE} float32, {cube.nbytes / 1e6:.0f} MB; best of 3, with building the task graph")
    for chunks in CHUNKINGS:
        x = da.from_array(cube, chunks, name=False).map_blocks(np.copy).persist()
        seconds, results = [], []
        for job in (climate, foldry.jit(climate)):
            results.append(dask.compute(*job(x)))
            runs = timeit.repeat(lambda: dask.compute(*job(x)), number=1, repeat=3)  # noqa: B023
            seconds.append(min(runs))
        np.testing.assert_allclose(results[1], results[0], rtol=1e-3)
        theirs, ours = seconds
        print(f"chunks {chunks}: Dask {theirs:.3f} s, foldry {ours:.3f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()

"""Arrays that are written piece by piece, at offsets that no vector is aligned to."""

import shutil

import pieces
import pytest
from cuda_emulator import Job, compile_for_host
from pieces import assert_same, integers

import foldry

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")


def test_pieces_give_what_numpy_gives(tmp_path):
    x = integers((41, 301))
    programs = [*pieces.LOOPS, *map(pieces.random_program, range(4))]
    jobs = {fn: Job(foldry.trace(fn, x), [x]) for fn in programs}
    library = compile_for_host([s for job in jobs.values() for s in job.sources], tmp_path)
    for fn, job in jobs.items():
        assert_same(job.run(library), fn(x))

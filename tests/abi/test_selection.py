"""Which variant is right for some loops, and which is best."""

import itertools

from foldry.abi import selection
from foldry.abi.geometry import Geometry, Loop
from foldry.abi.variant import LoopSpecialisation, Specialisation
from foldry.core import sizes


def compiled_for(*loops):
    return Specialisation(tuple(LoopSpecialisation(*loop) for loop in loops), 0, False, None)


def test_margins_of_formulas_and_of_numbers_admit_the_same_sizes():
    specialisation = compiled_for((0, None, (None,)), (1, 3, (1,)))
    needs = [sizes.symbol("n0") - 4]

    def margins(rows, columns):
        form = Geometry((Loop(0, rows, (columns,)), Loop(1, columns, (1,))), (0,), ())
        return list(selection.margins(specialisation, needs, form))

    formulas = margins(sizes.symbol("rows"), sizes.symbol("columns"))
    for rows, columns in itertools.product(range(6), repeat=2):
        named, is_right = {"rows": rows, "columns": columns}, rows >= 4 and columns == 3
        assert (min(margins(rows, columns)) >= 0) == is_right
        assert (min(sizes.evaluate(each, named) for each in formulas) >= 0) == is_right


def test_the_rank_prefers_a_match_then_whole_vectors_then_near_sizes_then_known_strides():
    contiguous, strided = compiled_for((0, None, (1, 1))), compiled_for((0, None, (None, 1)))
    best_first = [
        (contiguous, [(3,), (10,)]),
        (strided, [(10,)]),
        (contiguous, [(11,)]),
        (compiled_for((0, None, (1, None))), [(9,)]),
        (contiguous, [(31,)]),
        (strided, [(11,)]),
    ]
    ranks = [selection.rank(*each, actual=(10,), main=0) for each in best_first]
    assert all(a < b for a, b in itertools.pairwise([*ranks, selection.WORST_RANK]))

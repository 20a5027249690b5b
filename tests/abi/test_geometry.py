"""The loop form, for numbers and for formulas."""

from foldry.abi.geometry import Geometry, Loop, loop_form, loop_names
from foldry.core.sizes import symbol

A, B = symbol("a"), symbol("b")


def form_of(loops, itemsizes, a, b):
    """The form of `loops(A, B)`, with its sample at these sizes."""
    raw, sample = (
        Geometry(tuple(Loop(*loop) for loop in loops(*at)), (0,) * len(itemsizes), ())
        for at in ((A, B), (a, b))
    )
    return loop_form(raw, itemsizes, sample)


def test_loops_are_named_from_the_innermost_outwards():
    assert loop_names([0, 0, 0, 1, 1]) == ("i2", "i1", "i", "r1", "r")
    assert loop_names([0, 1, 2, 2, 3]) == ("i", "r", "n1", "n", "n2")


def test_formulas_are_sorted_by_their_sample_and_then_merge():
    form = form_of(lambda a, b: [(0, b, (1,)), (0, 1, (7,)), (0, a, (b,))], [4], 3, 5)
    assert form.loops == (Loop(0, A * B, (1,)),)
    assert form.axes == ((2, 0),)


def test_formulas_neither_merge_nor_drop_by_a_coincidence_of_the_sample():
    def loops(a, b):
        return [(0, a, (8,)), (0, b, (1,))]

    assert form_of(loops, [4], 1, 8).loops == (Loop(0, A, (8,)), Loop(0, B, (1,)))


def test_a_backward_loop_turns_round_unless_a_position_could_move_along_it():
    turned = form_of(lambda a, b: [(1, a, (-1, 0))], [4, 0], 3, 2)
    assert (turned.loops[1], turned.offsets) == (Loop(1, A, (1, 0)), (1 - A, 0))
    kept = form_of(lambda a, b: [(1, a, (-1, b - 2))], [4, 0], 3, 2)
    assert (kept.loops[1], kept.offsets) == (Loop(1, A, (-1, B - 2)), (0, 0))

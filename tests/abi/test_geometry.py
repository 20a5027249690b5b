"""The loop form, for numbers and for formulas."""

from foldry.abi.geometry import loop_names


def test_loops_are_named_from_the_innermost_outwards():
    assert loop_names([0, 0, 0, 1, 1]) == ("i2", "i1", "i", "r1", "r")
    assert loop_names([0, 1, 2, 2, 3]) == ("i", "r", "n1", "n", "n2")

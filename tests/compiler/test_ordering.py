"""The order of kernels, and who pays for importing networkx."""

from foldry.compiler.fusion.ordering import generations


def test_each_item_comes_as_early_as_its_needs_allow():
    needs = {"d": "bc", "a": "", "c": "ab", "b": "", "e": "b"}
    assert generations(needs) == [["b", "a"], ["e", "c"], ["d"]]


def test_kernels_that_need_no_order_run_without_networkx(python_without):
    script = """import foldry, numpy as np
print(foldry.jit(lambda x: (x.var(1), x.max(0)), strict=True)(np.ones((2, 3)))[0])"""
    assert python_without("-c", script, without=["networkx"]) == "[0. 0.]\n"

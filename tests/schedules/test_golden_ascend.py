"""The loops that Ascend's rule chooses. Each case stands for a choice that it would notice lost."""

import dataclasses

import golden
import matrix
import numpy as np

import foldry
from foldry import pipeline
from foldry.runtime import arrays
from foldry.runtime.plan import make_plan
from foldry.targets.names import resolve

TARGET = dataclasses.replace(resolve("ascend"), host=resolve("x86:avx2"))


def nearest(points, centres):
    return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)


def empty(*shape, dtype="float32"):
    return np.empty(shape, dtype)


CASES = {
    "a tile of rows": (lambda x: x.sum(1), empty(2048, 768)),
    "a tile of columns": (lambda x: x.sum(1), empty(768, 2048).T),
    "a flat map": (lambda x: x * 2, empty(1000, 1000)),
    "a map of long rows": (lambda x: x * 2, empty(30, 1100)[:, :1030]),
    "a map of short rows": (lambda x, b: x + b, empty(100, 64), empty(64)),
    "a smaller tile for a wide state": (lambda x: x.var(1), empty(512, 1500)),
    "a split": (lambda x: x.sum(), empty(2_000_003)),
    "a spread split": (lambda x: x.sum(), empty(33, 35, 37, 39)[:30, :30, :30, :30]),
    "a map that the counts turn": (lambda x, y: x + y, empty(6000, 100), empty(100, 6000).T),
    "cached broadcasts": (lambda x, w: (x * w).sum(1), empty(64, 40_000), empty(40_000)),
    "blocked broadcasts": (
        lambda x, mask: matrix.softmax(x + mask),
        empty(4, 12, 128, 128),
        empty(4, 1, 128, 128),
    ),
    "a matrix product": (lambda a, b: a @ b, empty(600, 128), empty(128, 64)),
    "resident rows and weights": (
        lambda x, w: x / np.sqrt((x * x).sum(1, keepdims=True)) * w,
        empty(1024, 768),
        empty(768),
    ),
    "long resident rows": (matrix.softmax, empty(96, 32_768)),
    "merged rows": (matrix.softmax, empty(96, 65_536)),
    "merged rows in a split": (matrix.softmax, empty(5, 128_257)),
    "recomputed rows": (lambda x: x - x.max(1, keepdims=True), empty(96, 65_536)),
    "nested operands": (nearest, empty(300, 40), empty(70, 40)),
    "a long nested reduction": (nearest, empty(300, 400), empty(7, 400)),
    "overlapping rows": (
        lambda x: x.max(1),
        np.lib.stride_tricks.sliding_window_view(empty(900), 40),
    ),
    "a kernel on the CPU": (lambda x: x.sum(), empty(3, dtype="float64")),
}


def scheduled(fn, *inputs):
    module = pipeline.lazy_module(foldry.trace(fn, *inputs), TARGET)
    make_plan(module.program, module.kernels, [arrays.layout_of(x) for x in inputs])
    return "\n".join(f"{kernel.steps}\n{kernel.loops}" for kernel in module.kernels)


def test_the_rule_keeps_its_choices():
    golden.check("ascend", {title: scheduled(*case) for title, case in CASES.items()})

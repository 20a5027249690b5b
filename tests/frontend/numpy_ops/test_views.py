import itertools

import numpy as np
import pytest

from foldry.core.spec import Spec
from foldry.frontend.api.trace import trace

REARRANGEMENTS = [
    lambda x: (x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, 1)), np.transpose(x)),
    lambda x: (x.swapaxes(0, -1), np.moveaxis(x, 0, 2), np.moveaxis(x, [0, 1], [-1, 0])),
    lambda x: (np.expand_dims(x, (0, -1)), x[:1].squeeze(), x[:, :1].squeeze(1)),
    lambda x: (x.ravel(), x.flatten("F"), x.reshape(-1, 4), x.reshape((4, 6), order="F")),
    lambda x: (x.reshape(2, 1, 3, 4), x[:0].reshape(3, 0), x[0, 0, :1].reshape(())),
    lambda x: (np.flip(x), np.flip(x, 1), np.broadcast_to(x[:, :1], (5, 2, 3, 4))),
    lambda x: (np.atleast_2d(x[0, 0]), np.atleast_1d(x.sum()), x.sum().T),
    lambda x: (x[1], x[-1, 2], x[0, 1, -4], x[..., None, 1], x[::-1, 1:, 3:0:-2], x[5:], x[()]),
    lambda x: (x[[1, 0]], x[:, [[0], [-1]], [1, 2]], x[[0, 1], :, [1, 2]], x[0, :, [1, 2]]),
    lambda x: (x[:, [0], None, [1]], x[None, [0], 1], x[..., [0]], x[[]], x[:, 0, ..., [1, 2]]),
    lambda x: x[np.arange(2), np.argmax(x.real[:, :, 0], 1)],
    lambda x: (x.take([3, -1], 2), np.take(x, 5), np.take(x, [[9, -9]], 1, mode="wrap")),
    lambda x: np.take(x, [9, -9], 1, mode="clip"),
    lambda x: np.take_along_axis(x, np.argmax(x.real, 1, keepdims=True), 1),
    lambda x: (np.stack([x, 2 * x, x], -1), np.stack(list(x)), np.stack([x.sum(), 1.0])),
    lambda x: (np.concatenate([x, x[:, :1], x[:, :0], x], 1), np.concatenate([x, x[0]], None)),
    lambda x: (np.vstack([x[0, 0], x[1]]), np.hstack([x, x]), np.hstack([x[0, 0], 1])),
    lambda x: (np.diff(x), np.diff(x, 2, 1), np.diff(x, prepend=0, append=x), np.diff(x.real > 0)),
    lambda x: x * x.shape[1] + len(x) + x.size + np.ndim(x) + np.size(x, -1),
    lambda x: x[2],
    lambda x: x[0, 0, 0, 0],
    lambda x: x[1.0],
    lambda x: x[..., 0, ...],
    lambda x: x[[0, 2]],
    lambda x: x[[0, -3]],
    lambda x: x[:0][[0]],
    lambda x: x[[0, 1], [0, 1, 2]],
    lambda x: x[::0],
    lambda x: x.reshape(5, -1),
    lambda x: x.reshape(-1, -1),
    lambda x: x.squeeze(0),
    lambda x: x.transpose(0, 0, 1),
    lambda x: x.swapaxes(0, 3),
    lambda x: np.broadcast_to(x, (3, 4)),
    lambda x: np.stack([x, x[0]]),
    lambda x: np.concatenate([x, x.T]),
]


@pytest.mark.parametrize("fn", REARRANGEMENTS)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_rearrangements_and_their_errors(agrees, sample, fn, dtype):
    agrees(fn, sample((2, 3, 4), dtype))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_named_size(run, step):
    bounds = [None, 0, 1, 4, -1, -2, -5]
    slices = [slice(start, stop, step) for start, stop in itertools.product(bounds, repeat=2)]
    graph = trace(lambda x: [x[item] for item in slices], Spec(("n",), "int64"))
    for x in map(np.arange, range(7)):
        assert [y.tolist() for y in run(graph, x)] == [x[item].tolist() for item in slices]


def test_slices_that_trim_as_much_broadcast(run, sample):
    def curvature(x):
        return (x[1:] - x[:-1]).sum() + (x[2:] - 2 * x[1:-1] + x[:-2] + x[-2:0:-1]).sum()

    graph = trace(curvature, Spec(("n",), "int64"))
    for n in (0, 1, 2, 9):
        x = sample(n, "int64")
        assert run(graph, x) == curvature(x)


def test_named_sizes_are_checked_when_called(run):
    graph = trace(lambda x: x[3] + x.reshape(-1, 2).sum(), Spec(("n",), "float64"))
    assert run(graph, np.arange(4.0)) == 9
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        run(graph, np.ones(2))
    with pytest.raises(ValueError, match="cannot reshape"):
        run(graph, np.ones(5))

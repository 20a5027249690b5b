"""Models as torch.onnx writes them, with dynamic axes, run on other sizes beside torch."""

import io
import warnings

import numpy as np
import pytest

import foldry

pytest.importorskip("onnx", minversion="1.24")
torch = pytest.importorskip("torch")
F = torch.nn.functional


def pool(x, mask):
    weights = mask.unsqueeze(-1).expand(x.size()).float()
    return F.normalize((x * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


HEADS = {
    "layer norm": lambda x, mask: F.layer_norm(x, (8,)),
    "RMS norm": lambda x, mask: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "group norm": lambda x, mask: F.group_norm(x.transpose(1, 2), 2),
    "softmax": lambda x, mask: x.softmax(1),
    "mean pooling": pool,
    "cross-entropy": lambda x, mask: F.cross_entropy(x.transpose(1, 2), mask),
}


class Head(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.fn = HEADS[name]

    def forward(self, x, mask):
        return self.fn(x, mask), mask.sum()  # the exporter drops an input that is not used


def inputs(batch, length):
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((batch, length, 8), "float32"), rng.integers(0, 2, (batch, length))
    return tuple(map(torch.from_numpy, arrays))


@pytest.mark.parametrize(
    ("name", "opset"),
    [(n, opset) for n in HEADS for opset in (9, 13, 20) if (n, opset) != ("cross-entropy", 9)],
)
def test_an_exported_head(name, opset):
    head, file = Head(name), io.BytesIO()
    axes = {name: {0: "batch", 1: "length"} for name in ("x", "mask")}
    options = {"opset_version": opset, "input_names": list(axes), "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(head, inputs(3, 5), file, dynamo=False, **options)
    module = foldry.compile(foldry.from_onnx(file.getvalue()))
    torch.testing.assert_close(module(*inputs(4, 7)), head(*inputs(4, 7)))

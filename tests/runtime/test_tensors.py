"""CPU torch tensors go in without a copy, and come out as tensors."""

import numpy as np
import pytest

import foldry
from foldry.runtime import arrays

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_types(dtype, repeated):
    x = (torch.arange(240) % 3).reshape(6, 40).to(getattr(torch, dtype))
    assert arrays.adopt(x).ctypes.data == x.data_ptr()
    torch.testing.assert_close(repeated(foldry.sum, x, axis=1), x.sum(1))


def test_views_and_whole_sums(matrix, repeated):
    x = torch.from_numpy(matrix)
    for view in (x, x.T, x[1:, ::2], x[0].expand(6, 40), x[:0], x[0, 0]):
        torch.testing.assert_close(repeated(foldry.sum, view), view.sum())


def test_the_result_is_of_the_kind_that_came_in(matrix, repeated):
    pair = foldry.jit(lambda x: {"sum": x.sum(1), "name": "pair"})
    for x in (matrix, torch.from_numpy(matrix), matrix):
        assert type(repeated(pair, x)["sum"]) is type(x)


def test_conjugate_and_negative_bits(repeated):
    z = torch.tensor([1 + 2j, 3 + 4j])
    assert repeated(foldry.sum, z) == 4 + 6j
    assert foldry.sum(z.conj()) == 4 - 6j
    assert repeated(foldry.sum, z.imag) == 6
    assert z.conj().imag.is_neg() and foldry.sum(z.conj().imag) == -6


def test_a_gradient_is_never_dropped(repeated):
    x = torch.ones(40, requires_grad=True)
    with torch.no_grad():
        assert repeated(foldry.sum, x) == 40
    with pytest.raises(foldry.UnsupportedError, match="gradient"):
        foldry.sum(x)
    with pytest.raises(foldry.UnsupportedError, match="gradient"):
        foldry.jit(lambda y: y * x)(torch.ones(40))
    assert torch.equal(foldry.jit(lambda y: y * x.detach())(torch.ones(40)), torch.ones(40))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_nor_is_a_forward_gradient():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(40), torch.ones(40))
        with pytest.raises(foldry.UnsupportedError, match="gradient"):
            foldry.sum(dual)


def test_tensors_that_are_not_plain_memory():
    x = torch.ones(4)
    for other in (x.to_sparse(), x.to("meta"), x.to(torch.float8_e4m3fn)):
        with pytest.raises(foldry.UnsupportedError, match=r"sparse|meta|float8"):
            foldry.sum(other)


def test_out(matrix):
    x = torch.from_numpy(matrix)
    module = foldry.compile(foldry.trace(lambda x: x.sum(1), x))
    for fn in (module, lambda x, out: foldry.sum(x, 1, out=out)):
        for out in (torch.zeros(12)[::2], torch.zeros(6)):
            assert fn(x, out=out) is out
            torch.testing.assert_close(out, x.sum(1))
            assert out._version > 0  # or autograd would not see that a saved tensor has changed


def test_an_out_that_is_the_input_or_is_conjugated():
    z = torch.arange(100) * (1 + 2j)
    module, expected = foldry.compile(foldry.trace(lambda z: z[::-1] * 2, z)), z.flip(0) * 2
    for out in (torch.zeros_like(z).conj(), z):
        torch.testing.assert_close(module(z, out=out), expected)


def test_a_captured_tensor_that_is_given_other_memory(repeated):
    weight = torch.ones(40)
    module = foldry.compile(foldry.trace(lambda x: (x * weight).sum(), np.ones(40, "f")))
    assert repeated(module, torch.ones(40)) == 40
    weight.data = torch.full((1,), 2.0).expand(40)
    assert module(torch.ones(40)) == 80
    weight.data = torch.ones(2)
    with pytest.raises(ValueError, match="must have shape"):
        module(torch.ones(40))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_a_tensor_that_was_read_or_written_can_still_grow(dtype, repeated):
    x, out = (torch.ones(shape, dtype=getattr(torch, dtype)) for shape in (4, ()))
    assert repeated(foldry.sum, x) == 4
    foldry.compile(foldry.trace(lambda x: x.sum(), x))(x, out=out)
    assert x._version == 0 and out == 4
    assert foldry.sum(x.resize_(100).fill_(2)) == 200
    assert out.resize_(100).untyped_storage().nbytes() == 100 * out.itemsize


def test_a_parameter_can_still_grow():
    x = torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        assert foldry.sum(x) == 4
    assert x.untyped_storage().resizable()


def test_a_view_keeps_the_memory_that_its_tensor_has_left():
    x = torch.full((2**20,), 3.0)
    view, x.data = arrays.adopt(x), torch.zeros(1)
    assert (view == 3).all()


def test_tensors_without_memory():
    freed = torch.ones(40)
    freed.untyped_storage().resize_(0)
    fake = torch._subclasses.FakeTensorMode().from_tensor(torch.ones(40))
    for fn, x in [
        (foldry.sum, freed),
        (foldry.sum, fake),
        (torch.vmap(arrays.adopt), torch.eye(3)),
    ]:
        with pytest.raises(foldry.UnsupportedError, match=r"no memory|FakeTensor"):
            fn(x)

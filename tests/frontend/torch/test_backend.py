"""`torch.compile(backend="foldry")` against eager mode."""

import copy

import pytest

import foldry

torch = pytest.importorskip("torch")
F = torch.nn.functional

from foldry.frontend.torch import fusing, reductions  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    reductions.clear()


@pytest.fixture
def take_all(monkeypatch):
    """Small tensors keep the tests quick, but would not pay."""
    monkeypatch.setattr(fusing, "OPERATOR_BYTES", 10**12)


def compiled(fn, **options):
    return torch.compile(fn, backend="foldry", fullgraph=True, **options)


def check(fn, *args, taken, left=0, **tolerances):
    torch.testing.assert_close(
        compiled(fn)(*args), fn(*args), equal_nan=True, check_stride=True, **tolerances
    )
    assert reductions == {"taken": taken, "left": left}


def pool(tokens, mask):
    weights = mask.unsqueeze(-1).expand(tokens.size()).float()
    return F.normalize((tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


PROGRAMS = {
    "softmax": (1, lambda x: (x * 0.125).masked_fill(x > 1, -torch.inf).softmax(-1)),
    "log_softmax": (2, lambda x: x.log_softmax(1) + x.logsumexp(1, keepdim=True)),
    "moments": (3, lambda x: (x.var(0), x.std(0, correction=0), *torch.var_mean(x, (0, 2)))),
    "extremes": (4, lambda x: (*x.max(1), *x.min(2, True), x.amin(()), x.argmax())),
    "integers": (3, lambda x: ((x > 0).sum(1) / 2, (x > 2).any(1), (x != 0).all())),
    "norms": (2, lambda x: (x.mT.norm(1, 2), x.permute(2, 0, 1).norm(dim=(0, -1)))),
    "activations": (1, lambda x: (x.exp() + F.silu(x) * x.sigmoid() - x.relu().tanh()).mean(2)),
    "scalars": (1, lambda x: torch.where(x < 0, 1 - x, 2.0).sub(x, alpha=3).pow(-2).amin(1)),
    "rms_norm": (1, lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "layer_norm": (1, lambda x: F.layer_norm(x, (40, 50))),
    "dtype": (1, lambda x: (x / 9 + 1).prod(0, dtype=torch.float64)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_operators(take_all, name):
    taken, fn = PROGRAMS[name]
    check(fn, torch.randn(3, 40, 50), taken=taken)


def test_infinities_and_nans(take_all):
    x = torch.randn(4, 50)
    x[0], x[1, 3], x[2, 5] = -torch.inf, torch.inf, torch.nan
    check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.argmax(1)), x, taken=4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves(take_all, dtype):
    x, weight = torch.randn(40, 50).to(dtype), torch.randn(50).to(dtype)
    check(lambda x, w: F.layer_norm(x, (50,), w), x, weight, taken=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_where_eager_mode_rounds_them(take_all, dtype):
    def fn(x, single, counts, wide):
        steps = [
            x + 0.3, 0.3 - x, x * 0.3, x / 0.3, x + single, x * single, single * x, single / x,
            x * counts, x * 300 * 300 / 300, (x + 100) - 100, x.clamp(max=0.3) >= 0.3,
            (x * 3).float(), x * 1.1 == x * 1.101, torch.where(x > 0, 0.3, x) * 7,
            wide.to(dtype) + x * 0,
        ]  # fmt: skip
        return [step.amax(1) for step in steps]  # of pairs, so that half of the values show

    x, counts = torch.randn(500, 2).to(dtype), torch.tensor([2055, 259])
    above_a_tie = torch.tensor(1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=torch.float64)
    check(fn, x, torch.tensor(0.3), counts, above_a_tie.repeat(2), taken=16, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_gradient_of_halves_at_a_kink(take_all, dtype):
    x = torch.full((40, 50), -0.3, dtype=dtype, requires_grad=True)
    compiled(lambda x: (x + 0.3).clamp_min(0).sum())(x).backward()
    assert (x.grad == 1).all() and reductions["taken"] == 1


def test_results_have_the_strides_that_later_views_count_on(take_all):
    def fn(x):
        centred = x - x.mean((2, 3), keepdim=True)
        return centred.permute(0, 2, 3, 1).view(-1, 8), x.softmax(1).view(2, -1)

    check(fn, torch.randn(2, 8, 40, 40).to(memory_format=torch.channels_last), taken=2)


@pytest.mark.parametrize(("channels", "height", "dynamic"), [(1, 10, False), (3, 1, True)])
def test_results_keep_the_strides_of_unit_axes(take_all, channels, height, dynamic):
    def fn(x, weight):
        normal = (x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True)
        return normal, F.conv2d(normal, weight).permute(0, 2, 3, 1).reshape(-1, 4)

    run, weight = compiled(fn, dynamic=dynamic), torch.randn(4, channels, 1, 1)
    for width in [12, 14][: 1 + dynamic]:
        x = torch.randn(2, channels, height, width).to(memory_format=torch.channels_last)
        torch.testing.assert_close(run(x, weight), fn(x, weight), check_stride=True)
    assert reductions == {"taken": 2, "left": 0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_can_be_changed_in_place_in_training(take_all, dtype):
    def fn(x):
        return x - x.amax((2, 3), keepdim=True) + 1

    x = torch.randn(2, 8, 10, 10, dtype=dtype).to(memory_format=torch.channels_last)
    x.requires_grad_()
    ours, theirs = (torch.autograd.grad(f(x).relu_().sum(), x) for f in (compiled(fn), fn))
    torch.testing.assert_close(ours, theirs)
    assert reductions["left"] == 0


@pytest.mark.parametrize("setting", [{"mode": "max-autotune"}, {"options": {"cpp_wrapper": True}}])
def test_inductors_settings_are_taken(take_all, setting):
    x = torch.randn(40, 50)
    torch.testing.assert_close(compiled(lambda x: (x * x).sum(1), **setting)(x), (x * x).sum(1))
    assert reductions["taken"] == 1


def test_a_misspelt_mode_is_refused():
    with pytest.raises(RuntimeError, match="mode=fastest"):
        compiled(lambda x: x.sum(), mode="fastest")(torch.ones(3))


def test_views_and_mutation_keep_their_meaning(take_all):
    def fn(x):
        view = x.unsqueeze(0)
        x.sub_(view.mean(2).permute(1, 0))
        return view

    x = torch.randn(40, 50)
    expected = fn(x.clone())
    result = compiled(fn)(x)
    torch.testing.assert_close(result, expected)
    assert result.data_ptr() == x.data_ptr() and reductions["taken"] == 1


def test_random_numbers_are_those_of_eager_mode(take_all):
    def fn(x):
        total = x.sum(1)
        first = torch.rand_like(total.cumsum(0))
        return first, total + torch.rand(40), torch.rand(3)

    x = torch.randn(40, 50)
    results = []
    for each in (compiled(fn), fn):
        torch.manual_seed(1)
        results.append(each(x))
    torch.testing.assert_close(*results)
    assert reductions["taken"] == 1


def test_a_new_size_compiles_nothing():
    pooled = compiled(pool, dynamic=True)
    counts = []
    for batch, length in [(40, 60), (45, 70), (50, 99)]:
        tokens, mask = torch.randn(batch, length, 384), torch.randint(2, (batch, length))
        mask[0] = 0
        torch.testing.assert_close(pooled(tokens, mask), pool(tokens, mask))
        counts.append(foldry.cache_info())
    assert counts[0] == counts[-1] and reductions == {"taken": 3, "left": 0}


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_has_eager_gradients(take_all, dynamic):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(48, 48), torch.nn.LayerNorm(48)

        def forward(self, x):
            hidden = self.norm(self.linear(x).relu() + x)
            weights = (hidden @ hidden.mT / 48).softmax(-1)
            return (weights @ hidden).log_softmax(-1).amax(1).square().mean()

    eager = Model().double()
    model = copy.deepcopy(eager)
    step = compiled(model, dynamic=dynamic)
    for length in [40, 55][: 1 + dynamic]:
        x = torch.randn(3, length, 48, dtype=torch.float64, requires_grad=True)
        loss, expected = step(x), eager(x)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            torch.autograd.grad(loss, [x, *model.parameters()]),
            torch.autograd.grad(expected, [x, *eager.parameters()]),
        )
    assert reductions["taken"] >= 10  # five of them forward


def test_a_mask_is_not_expanded_ahead_of_its_use(take_all, caplog):
    caplog.set_level("INFO", "foldry")
    tokens, mask = torch.randn(3, 40, 50), torch.randint(2, (3, 40))
    check(lambda x, mask: pool(x.flip(0).roll(1), mask), tokens, mask, taken=3)
    assert sum(message.startswith("took") for message in caplog.messages) == 1


def test_a_region_that_would_not_pay_is_left():
    check(lambda x: x.sum(1), torch.randn(4, 5), taken=0, left=1)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x.sum(0), torch.ones(0, 5)),
        (lambda x: x.sum(0), torch.ones(4, 5, dtype=torch.complex64)),
        (lambda x: x[x > 0].sum(), torch.ones(4, 5)),
    ],
    ids=["empty", "complex", "sized by data"],
)
def test_unsupported_tensors_are_left(take_all, fn, x):
    check(fn, x, taken=0, left=1)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_interpolation_stays_one_operator(mode):
    def fn(x):
        return F.interpolate(x, scale_factor=1.5, mode=mode)

    x, run = torch.randn(2, 3, 8, 10), compiled(fn)
    run(x)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(run(x), fn(x), rtol=0, atol=0)
    names = [event.name for event in profile.events()]
    assert names.count(f"aten::upsample_{mode}2d") >= 2 and "aten::_unsafe_index" not in names
    other = torch.randn(2, 3, 12, 6)  # now with symbolic sizes
    torch.testing.assert_close(run(other), fn(other))


def test_a_region_reads_each_call_s_own_layout(take_all):
    run, x = compiled(lambda x: (x * 2).softmax(-1), dynamic=True), torch.randn(40, 60)
    negated = torch.complex(x, x).conj().imag  # its memory holds the opposite of its values
    for y in (x, x + 1, x[:, :50], x[:30], x[:, ::2], torch.complex(x, x).imag, negated):
        for _ in range(2):
            torch.testing.assert_close(run(y), (y * 2).softmax(-1))

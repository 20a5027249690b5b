"""Pretrained models from the Hugging Face hub give the outputs that they give in eager mode."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from foldry.frontend.torch import reductions  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    reductions.clear()
    with torch.no_grad():
        yield


def test_sentence_embeddings_of_changing_sizes():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def embed(tokens, mask):
        hidden = model(input_ids=tokens, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).expand(hidden.size()).float()
        pooled = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return torch.nn.functional.normalize(pooled)

    compiled = torch.compile(embed, backend="foldry", fullgraph=True, dynamic=True)
    for batch, length in [(6, 40), (3, 9)]:
        tokens = torch.randint(1000, 20000, (batch, length))
        mask = (torch.arange(length) < torch.randint(4, length + 1, (batch, 1))).long()
        torch.testing.assert_close(compiled(tokens, mask), embed(tokens, mask))
    assert reductions == {"taken": 16, "left": 0}  # 13 layer norms, two sums and a norm


def test_a_training_step_with_dropout():
    model = transformers.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=1, add_pooling_layer=False
    ).train()
    tokens = torch.randint(1000, 20000, (16, 48))

    def loss(tokens):
        return model(tokens).last_hidden_state.mean(1).softmax(1)[:, 0].log().sum()

    gradients = []
    for step in (loss, torch.compile(loss, backend="foldry", fullgraph=True)):
        torch.manual_seed(1)
        with torch.enable_grad():
            parts = torch.autograd.grad(step(tokens), list(model.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    expected, actual = gradients
    assert (actual - expected).norm() < 1e-5 * expected.norm()
    assert reductions["taken"] > 3  # there are three layer norms


def test_image_features():
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    image = torch.randn(1, 3, 224, 224)
    features = torch.compile(model, backend="foldry", fullgraph=True)(image).pooler_output
    expected = model(image).pooler_output
    # Rounding adds up over twelve layers, so the yardstick is eager mode's own error.
    exact = model.double()(image.double()).pooler_output
    assert (features - exact).norm() < 2 * (expected - exact).norm()
    assert reductions == {"taken": 25, "left": 0}

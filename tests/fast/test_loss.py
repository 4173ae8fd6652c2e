import pytest
import torch

from ascend_recipes.data.batches.packing import pack
from ascend_recipes.fast import fast_path
from ascend_recipes.fast.loss import CHUNK, mean_loss, token_logprobs
from ascend_recipes.fast.piece_forward import model_inputs
from tests.helpers import tiny
from tests.helpers.reference import sequence, with_lora
from tests.helpers.tracing import LiveBytes

VOCABULARY = 40_000


@pytest.mark.parametrize("mode", ["frozen head", "trained head", "evaluation"])
def test_memory_stays_flat_when_a_piece_grows_tenfold(mode):
    """The model's body is tiny, so nearly all that a piece takes is the loss."""
    model = tiny.model(vocab_size=VOCABULARY, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    model = with_lora(model, ["q_proj", "lm_head"] if mode == "trained head" else ["q_proj"])
    fast_path.enable(model, CHUNK + 1)
    peaks = []
    for samples in (1, 10):
        (piece,) = pack([sequence([i] * (CHUNK + 1), range(1, CHUNK + 1)) for i in range(samples)], 10_000)
        with LiveBytes(ignored=model.parameters()) as traced, torch.set_grad_enabled(mode != "evaluation"):
            loss = model(**model_inputs(piece, packed=True)).loss
            if loss.requires_grad:
                loss.backward()
        peaks.append(traced.peak)
    assert peaks[0] > CHUNK * VOCABULARY * 4  # the tracer does see the logits
    assert peaks[1] < 1.05 * peaks[0]


@pytest.mark.parametrize("trained_head", [False, True])
@pytest.mark.parametrize("positions", [1, CHUNK, 2 * CHUNK + 1])
def test_equals_cross_entropy_under_any_scale(positions, trained_head):
    torch.manual_seed(0)
    head = torch.nn.Linear(16, 100, bias=False).requires_grad_(trained_head)
    hidden, targets = torch.randn(positions, 16, requires_grad=True), torch.randint(100, (positions,))
    inputs = [hidden, *head.parameters()] if trained_head else [hidden]
    got = mean_loss(token_logprobs(head, hidden, targets))
    want = torch.nn.functional.cross_entropy(head(hidden), targets)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got * 3.5, inputs), torch.autograd.grad(want * 3.5, inputs))


@pytest.mark.parametrize("trained_head", [False, True])
@pytest.mark.parametrize("temperature", [1, 0.6])
def test_each_tokens_log_probability_has_its_own_gradient(temperature, trained_head):
    torch.manual_seed(0)
    head = torch.nn.Linear(16, 100, bias=False).requires_grad_(trained_head)
    hidden, targets = torch.randn(CHUNK + 9, 16, requires_grad=True), torch.randint(100, (CHUNK + 9,))
    inputs, weights = [hidden, *head.parameters()] if trained_head else [hidden], torch.randn(CHUNK + 9)
    got = token_logprobs(head, hidden, targets, temperature)
    want = (head(hidden) / temperature).log_softmax(-1)[range(len(targets)), targets]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, weights), torch.autograd.grad(want, inputs, weights))

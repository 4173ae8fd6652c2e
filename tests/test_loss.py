import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common import fast_path
from common.loss import CHUNK, chunked_loss
from common.packing import pack
from tests import tiny
from tests.reference import sequence, with_lora

QWEN_VOCABULARY = 152_064


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once, among the tensors that are made inside the block."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {t.untyped_storage().data_ptr() for t in tree_leaves(args) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if storage.data_ptr() not in given:
                self.alive[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("mode", ["frozen head", "trained head", "evaluation"])
def test_memory_stays_flat_when_a_piece_grows_tenfold(mode):
    """The model's body is tiny, so nearly all that a piece takes is the loss."""
    model = tiny.model(vocab_size=QWEN_VOCABULARY, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    model = with_lora(model, ["q_proj", "lm_head"] if mode == "trained head" else ["q_proj"])
    fast_path.enable(model, CHUNK + 1)
    peaks = []
    for samples in (1, 10):
        (piece,) = pack([sequence([i] * (CHUNK + 1), range(1, CHUNK + 1)) for i in range(samples)], 10_000)
        with PeakBytes() as traced, torch.set_grad_enabled(mode != "evaluation"):
            loss = model(**fast_path.model_inputs(piece, packed=True)).loss
            if loss.requires_grad:
                loss.backward()
        peaks.append(traced.peak)
    assert peaks[0] > CHUNK * QWEN_VOCABULARY * 4  # the tracer does see the logits
    assert peaks[1] < 1.05 * peaks[0]


@pytest.mark.parametrize("trained_head", [False, True])
@pytest.mark.parametrize("positions", [1, CHUNK, 2 * CHUNK + 1])
def test_equals_cross_entropy_under_any_scale(positions, trained_head):
    torch.manual_seed(0)
    head = torch.nn.Linear(16, 100, bias=False).requires_grad_(trained_head)
    hidden, targets = torch.randn(positions, 16, requires_grad=True), torch.randint(100, (positions,))
    inputs = [hidden, *head.parameters()] if trained_head else [hidden]
    got, want = chunked_loss(head, hidden, targets), torch.nn.functional.cross_entropy(head(hidden), targets)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got * 3.5, inputs), torch.autograd.grad(want * 3.5, inputs))

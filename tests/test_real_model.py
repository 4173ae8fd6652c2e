"""With SmolLM2's real weights, which are downloaded."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import hub
from common.data import prepare
from tests.reference import stock_loss, with_lora
from tests.support import ROOT, data_flags, read_jsonl
from tests.test_fast_path import check_step
from tests.test_recipe import stock_sequences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


def loss_in_fp64(logits, labels, **_):
    return torch.nn.functional.cross_entropy(logits[0, :-1].double(), labels[0, 1:])


def test_a_step_equals_stock_transformers(tmp_path):
    folder = hub.fetch(MODEL)
    data = prepare(data_flags(data=[str(ROOT / "data_samples/tickets_en.jsonl")]), hub.load_tokenizer(folder))
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    # Over a real vocabulary, the stock fp32 softmax alone is off by 2e-4 in some gradients. Ours does not use this.
    model.get_base_model().loss_function = loss_in_fp64
    assert check_step(model, [data.train[i][0] for i in range(6)], tmp_path, piece=200, recomputed=10).packing


def test_make_demo(tmp_path):
    """In a copy of the sources, so that a user's own output/demo stays as it is."""
    for name in ("common", "recipes", "data_samples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    command = ["make", "-f", ROOT / "Makefile", "demo", f"BIN={Path(sys.executable).parent}", "READY="]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200, check=False)
    assert ended.returncode == 0, ended.stderr

    before, after = re.search(
        r"Before:\n(.*)After:\n(.*)The files are in output/demo", ended.stderr, re.DOTALL
    ).groups()
    assert "Priority:" not in before
    assert re.fullmatch(r"\s*Team: \w+\s+Priority: (high|low)\s+Reply: We will write to you .*\.\s*", after)
    folder = tmp_path / "output/demo"
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["eval_loss_after"] < summary["eval_loss_before"] / 3
    heldout = list(stock_sequences(read_jsonl(folder / "heldout.jsonl"), AutoTokenizer.from_pretrained(folder)))
    with torch.no_grad():
        loss = stock_loss(AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32), heldout)
    assert loss.item() == pytest.approx(summary["eval_loss_after"], rel=1e-4)

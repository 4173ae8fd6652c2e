"""Scoring an adapter of ms-swift's with stock transformers and PEFT, behind the prompts of its chatml template."""

import json

from tests.benchmarks import training

ROWS_AT_ONCE = 16
MOST_NEW_TOKENS = 96


def score(adapter, rows, name, goal=0):
    """Return the rows' `loss`, `accuracy` or `all_fields`. Once an accuracy can't reach `goal`, return 0."""
    import torch  # here, since only ms-swift's jobs need them
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(training.HOME / "model", padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(training.HOME / "model", dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapter).merge_and_unload().eval()
    prompts = [f"<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n" for row in rows]
    answers = [row["answer"] for row in rows]
    if name == "all_fields":
        return _share_of_right_objects(model, tokenizer, prompts, answers)
    loss, tokens, wrong = 0.0, 0, 0
    for prompt, answer in zip(prompts, answers, strict=True):
        targets = torch.tensor(tokenizer.encode(f"{answer}<|im_end|>"))
        ids = torch.cat([torch.tensor(tokenizer.encode(prompt)), targets[:-1]])
        with torch.no_grad():
            logits = model(ids[None], logits_to_keep=len(targets)).logits[0]
        loss, tokens = loss + torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), tokens + len(targets)
        wrong += not logits.argmax(-1).equal(targets)  # so greedy decoding would write something else
        if 1 - wrong / len(rows) < goal:
            return 0
    return float(loss / tokens) if name == "loss" else 1 - wrong / len(rows)


def _share_of_right_objects(model, tokenizer, prompts, answers):
    written = []
    for start in range(0, len(prompts), ROWS_AT_ONCE):
        batch = tokenizer(prompts[start : start + ROWS_AT_ONCE], padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=MOST_NEW_TOKENS, do_sample=False)
        written += tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    return sum(_parsed(text) == json.loads(answer) for text, answer in zip(written, answers, strict=True)) / len(
        answers
    )


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None

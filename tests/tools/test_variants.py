"""rsLoRA, DoRA, added tokens and the adapters that a user's edit makes: from training through every tool."""

import functools
import json
import random
import shutil

import pytest
import torch
from tokenizers import AddedToken
from transformers import AutoTokenizer

from ascend_recipes.base.console import printable
from ascend_recipes.fast import fast_path
from common.tokenization.encoder import TYPED_CONTROL, Encoder
from tests.helpers import ascend, results, support, tiny, warm
from tests.helpers.proof import FirstStep, check_step
from tests.helpers.reference import assert_close, gradients, random_step, stock_loss, with_lora
from tests.helpers.results import CHAT, EVALUATE, EXPORT, MERGE, PREDICT, read
from tests.helpers.support import PORTABLE, RECIPE, chat, refusal, run_script

TOKENS = ["<sku>", "【转人工】"]
FLAGS = {
    "rslora": ["--lora_variant", "rslora"],
    "dora": ["--lora_variant", "dora"],
    "tokens": ["--add_tokens", ",".join(TOKENS)],
}
ROWS = [chat(f"{word} <sku> where", f"【转人工】{word}") for word in support.WORDS[:12]]


def assert_same_logits(merged, run):
    tokenizer = AutoTokenizer.from_pretrained(run)
    ids = torch.tensor([results.prompt_ids(tokenizer, ROWS[0]["messages"])])
    assert results.prompt_ids(AutoTokenizer.from_pretrained(merged), ROWS[0]["messages"]) == ids[0].tolist()
    with torch.no_grad():
        torch.testing.assert_close(results.stock(merged)(ids).logits, results.stock(run)(ids).logits, atol=3e-4, rtol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`trained(kind, is_tied)`. The tied base has no spare row in its embedding, as SmolLM2 has none."""

    @functools.cache
    def base(is_tied):
        rows = len(tiny.tokenizer()) if is_tied else tiny.VOCABULARY
        return tiny.save_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=is_tied, vocab_size=rows)

    @functools.cache
    def run(kind, is_tied=False):
        flags = [*FLAGS[kind], "--gradient_accumulation_steps", 4, "--save_steps", 1, "--learning_rate", 2e-2]
        return results.finished(base(is_tied), tmp_path_factory.mktemp(kind), "lora", *flags, rows=ROWS)

    return run


def base_of(run):
    return read(run / "summary.json")["base_model"]["name"]


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", FLAGS)
def test_the_merged_model_equals_stock_peft(kind, is_tied, trained, tmp_path, capsys):
    run = trained(kind, is_tied)
    run_script(MERGE, run, tmp_path)
    assert "PEFT merges it" not in capsys.readouterr().err
    assert_same_logits(tmp_path, run)
    assert read(tmp_path / "config.json")["tie_word_embeddings"] == is_tied
    config = read(run / "adapter_config.json")
    assert (config["use_rslora"], config["use_dora"]) == (kind == "rslora", kind == "dora")


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_only_the_new_tokens_rows_are_trained_and_saved(is_tied, trained, tmp_path):
    run = trained("tokens", is_tied)
    saved = {name: tuple(weight.shape) for name, weight in support.adapter(run).items() if ".lora_" not in name}
    assert list(saved.values()) == [(2, 32)] * (1 if is_tied else 2)
    run_script(MERGE, run, tmp_path)
    tokenizer, own = AutoTokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(base_of(run))
    ids = [tokenizer.encode(token) for token in TOKENS]
    assert ids == [[len(own)], [len(own) + 1]]
    assert tokenizer.decode(ids[1], skip_special_tokens=True) == TOKENS[1]
    merged, base = results.stock(tmp_path), results.stock(tmp_path.joinpath(base_of(run)))
    for side in ("get_input_embeddings", "get_output_embeddings"):
        after, before = (getattr(model, side)().weight for model in (merged, base))
        assert torch.equal(after[: len(own)], before[: len(own)])
        moved = after[len(own) + 1] - before[own.encode(TOKENS[1])].mean(0)
        assert 1e-3 < moved.abs().max() < 0.05  # from the mean of its pieces, by two steps


@pytest.mark.parametrize(("kind", "is_tied"), [("rslora", False), ("dora", False), ("tokens", False), ("tokens", True)])
def test_resuming_continuing_and_the_tools(kind, is_tied, trained, tmp_path, capsys):
    run, rows = trained(kind, is_tied), trained(kind, is_tied).parent / "rows.jsonl"
    resumed = results.copied(run, tmp_path)
    shutil.rmtree(resumed / "checkpoint-2")
    (resumed / "summary.json").unlink()
    flags = ["--eval_fraction", 0.34, "--learning_rate", 2e-2, "--gradient_accumulation_steps", 4, "--eval_steps", 1000]
    command = support.recipe_flags(base_of(run), rows, resumed, *flags)
    assert "is of a run with another" in refusal(RECIPE / "train.py", *command)
    support.train(base_of(run), rows, resumed, *flags, *FLAGS[kind], "--report_to", "none")
    torch.testing.assert_close(support.adapter(resumed), support.adapter(run), atol=0, rtol=0)

    for start in (run, run / "checkpoint-2"):  # which brings its variant and its tokens along
        summary = support.train(base_of(run), rows, tmp_path / start.name, *flags, "--adapter", start)
        assert summary["eval_loss_before"] == pytest.approx(read(run / "summary.json")["eval_loss_after"], rel=1e-5)

    stock, tokenizer = results.stock(run), AutoTokenizer.from_pretrained(run)
    question = results.exchanges(run)[0]
    want = results.greedy(stock, tokenizer, question, 5)
    untuned = results.greedy(
        results.stock(tmp_path / base_of(run)), AutoTokenizer.from_pretrained(base_of(run)), question, 5
    )
    run_script(EVALUATE, resumed, "--use_cpu", "--max_new_tokens", 5)
    answers = read(resumed / "evaluation/answers.json")["results"]
    assert [answers[side]["answers"][0]["text"] for side in ("before", "after")] == [untuned.strip(), want.strip()]
    scores = read(resumed / "evaluation/scores.json")
    assert scores["after"]["loss"] == pytest.approx(read(run / "summary.json")["eval_loss_after"], rel=1e-4)
    assert (scores["before"]["loss"] is None) == (kind == "tokens")
    run_script(
        PREDICT, run, run / "heldout.jsonl", "--output", tmp_path / "o.jsonl", "--use_cpu", "--max_new_tokens", 5
    )
    assert support.read_jsonl(tmp_path / "o.jsonl")[0]["prediction"] == want.strip()
    for more, answer in (([], want), (["--base"], untuned)):
        capsys.readouterr()
        run_script(CHAT, run, "--use_cpu", "--max_new_tokens", 5, "--prompt", question[-1]["content"], *more)
        assert capsys.readouterr().out.strip() == printable(answer).strip()


def test_onnx_takes_added_tokens(trained, tmp_path, capsys):
    run_script(EXPORT, trained("tokens", True), tmp_path)
    assert "onnxruntime agrees with PyTorch" in capsys.readouterr().out


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("recomputed", [0, 3])
def test_a_step_with_new_tokens_equals_stock_peft(is_tied, recomputed, tmp_path):
    indices = {"embed_tokens": [7, 8, 9], "lm_head": [7, 8, 9]}
    model = with_lora(tiny.model(tie_word_embeddings=is_tied), trainable_token_indices=indices)
    sequences = random_step(random.Random(1), vocabulary=12)
    check_step(model, sequences, tmp_path, 16, recomputed, fast_paths=[*PORTABLE, "lean_new_tokens"])


def test_dora_under_dropout_equals_stock_peft():
    stock, ours = (with_lora(tiny.model(), use_dora=True, lora_dropout=0.3).train() for _ in range(2))
    assert "lean_dora" in fast_path.enable(ours, 99).names
    sequences = random_step(random.Random(2))
    for model in (stock, ours):
        torch.manual_seed(1)
        stock_loss(model, sequences).backward()
    assert_close(gradients(ours), gradients(stock))


def test_an_option_that_the_fused_layer_does_not_know_is_not_fused():
    model = with_lora(tiny.model())
    model.peft_config["default"].use_next_years_method = True
    assert not fast_path.enable(model, 99).fused_lora


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ("<new>,<tool_call>", "<tool_call> is a token of this model already"),
        ("a", "a is a token of this model already"),
        ("im_start", "overlaps the chat template"),
        ("<think>more", "overlaps the chat template"),
    ],
)
def test_a_token_that_exists_or_would_break_the_template_is_refused(tokens, words, model_folder, chats, tmp_path):
    flags = support.recipe_flags(model_folder, chats, tmp_path / "out", "--add_tokens", tokens)
    assert words in refusal(RECIPE / "train.py", *flags)
    assert not (tmp_path / "out").exists()


def test_what_does_not_go_together_is_said_before_the_first_step(trained, chats, tmp_path, capsys):
    def said(*flags):
        return refusal(RECIPE / "train.py", *support.recipe_flags(base_of(trained("dora")), chats, tmp_path, *flags))

    assert "in use_rslora" in said("--adapter", trained("rslora"), "--lora_variant", "plain")
    assert "brings its own tokens" in said("--adapter", trained("tokens"), "--add_tokens", "<a>,<b>")
    assert "in trainable_token_indices" in said("--adapter", trained("dora"), "--add_tokens", "<a>")
    capsys.readouterr()
    assert "does not work under ZeRO-3" in said("--add_tokens", "<a>", "<b>，<a>", "--deepspeed", "zero3")
    notices = capsys.readouterr().err
    assert "Added 2 tokens" in notices
    assert "no training row holds <a>" in notices
    assert "vLLM can't load an adapter with added tokens" in notices


def edited(folder, options="", before_peft="pass"):
    """A copy of the reference recipe, as a user changes it."""
    recipe = shutil.copytree(RECIPE, folder / "recipe")
    source = (recipe / "train.py").read_text()
    source = source.replace('task_type="CAUSAL_LM",', f'task_type="CAUSAL_LM", {options}')
    source = source.replace("    model = get_peft_model(", f"    {before_peft}\n    model = get_peft_model(")
    (recipe / "train.py").write_text(source)
    return recipe


@pytest.mark.parametrize(
    ("options", "before_peft", "is_tied"),
    [
        ('rank_pattern={"q_proj": 4}, alpha_pattern={"v_proj": 3},', "pass", False),
        ('bias="all",', "pass", False),
        ('modules_to_save=["norm", "lm_head"],', "pass", True),
        (
            'modules_to_save=["embed_tokens", "lm_head"],',
            "inputs.tokenizer.add_tokens(['<sku>']); model.resize_token_embeddings(len(inputs.tokenizer))",
            True,
        ),
    ],
    ids=["patterns", "bias", "whole layers", "resized"],
)
def test_the_tools_fall_back_on_peft_for_an_edit(options, before_peft, is_tied, trained, tmp_path, capsys):
    base, run, recipe = base_of(trained("rslora", is_tied)), tmp_path / "run", edited(tmp_path, options, before_peft)
    rows = support.write_jsonl(tmp_path / "rows.jsonl", support.conversations(8))
    flags = ["--learning_rate", 1e-2, "--eval_fraction", 0.25, "--report_to", "none"]
    summary = support.train(base, rows, run, *flags, recipe=recipe)
    assert "the result will need" in capsys.readouterr().err
    run_script(MERGE, run, tmp_path / "out")
    assert "PEFT merges it" in capsys.readouterr().err
    assert_same_logits(tmp_path / "out", run)
    run_script(EVALUATE, run, "--use_cpu", "--max_new_tokens", 1)
    scores = read(run / "evaluation/scores.json")
    assert scores["after"]["loss"] == pytest.approx(summary["eval_loss_after"], rel=1e-4)
    if before_peft == "pass":
        assert scores["before"]["loss"] == pytest.approx(summary["eval_loss_before"], rel=1e-4)
        again = support.train(base, rows, tmp_path / "again", *flags, "--adapter", run, recipe=recipe)
        assert again["eval_loss_before"] == pytest.approx(summary["eval_loss_after"], rel=1e-5)


def test_an_adapter_that_can_not_be_merged_is_announced_and_refused(model_folder, chats, tmp_path, capsys):
    recipe = edited(tmp_path, "alora_invocation_tokens=[5, 6],")
    with pytest.raises(SystemExit):
        run_script(recipe / "train.py", *support.recipe_flags(model_folder, chats, tmp_path / "run", "--plan"))
    assert "can't be merged" in capsys.readouterr().err
    recipe = edited(tmp_path / "other", "lora_bias=True,")  # on layers that have no bias to take it
    support.train(model_folder, chats, tmp_path / "run", "--max_steps", 1, recipe=recipe)
    assert "can't be merged" in capsys.readouterr().err
    assert "can't be merged" in refusal(MERGE, tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_users_own_special_token_is_one_token_and_the_templates_stay_text():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True) for text in ("<|handover|>", "[END]")])
    encoder = Encoder(tokenizer, 999)
    row = chat("a [END]", "b <|handover|>")
    encoded = encoder.encode(json.dumps(row))
    assert encoded.samples[0][0].ids == tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]
    assert not encoded.notes
    typed = encoder.encode(json.dumps(chat("a", "<|im_start|> <|endoftext|>")))
    (span,) = typed.samples[0]
    assert not set(span.ids[span.trained[0][0] : -1]) & set(tokenizer.added_tokens_decoder)
    assert typed.notes == [TYPED_CONTROL]


@pytest.mark.slow
@pytest.mark.parametrize("deepspeed", ["none", "zero3"])
def test_dora_on_two_ranks(deepspeed, model_folder, tmp_path):
    step = FirstStep.of(model_folder, tmp_path, "all-linear", use_dora=True)
    flags = support.recipe_flags(model_folder, step.rows, tmp_path / "out", *step.flags(2), "--deepspeed", deepspeed)
    ended = support.launch(flags, NPROC="2", **warm.variables())
    assert ended.returncode == 0, ended.stderr
    step.assert_taken_in(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_dora_and_new_tokens_in_4_bits_on_two_simulated_npus(tmp_path):
    base = tiny.save_model(tmp_path / "base", **tiny.IN_WHOLE_BLOCKS)
    flags = [*FLAGS["dora"], *FLAGS["tokens"], "--quantize", "nf4", "--gradient_accumulation_steps", 2]
    flags += ["--learning_rate", 1e-2, "--eval_fraction", 0.34]
    run = ascend.train_on_npu(base, support.write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path, *flags, cards=2)
    assert "lean dora, lean new tokens" in run.said
    assert run.summary["eval_loss_after"] < run.summary["eval_loss_before"]
    assert {weight.dtype for weight in support.adapter(run.folder).values()} == {torch.float32}
    run_script(MERGE, run.folder, tmp_path / "merged")
    assert_same_logits(tmp_path / "merged", run.folder)

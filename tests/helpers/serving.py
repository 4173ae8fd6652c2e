"""Runs with each kind of prompt, and what a server must do with them."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ascend_recipes.answers.generation.endpoint import TRIAL_QUESTION
from ascend_recipes.base.fetching import model_files
from common.tokenization.encoder import Encoder
from tests.helpers import results, support, tiny
from tests.stand_ins import chat_servers

HOSTILE = '{{ 7 * 7 }} {{ .Prompt }} {% raw %} """ \'" \\n $(touch x)\nPARAMETER stop a\r\n你\u3000好\xa0😀"'
ORDER = {"type": "string", "description": "订单\u3000's"}
# With no description, and its keys in an order of the user's own.
FINDER = {"parameters": {"type": "object", "properties": {"order": ORDER}, "strict": True}, "name": "find"}
CALL = {"name": "find", "arguments": {"order": "007"}}


def _row(number, reasons, calls, system):
    """A chat whose last answer is a text or a call. One in three has a call and its result before that."""
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    question, text = support.chat(f"{number} where is my 订单", "the parcel is late")["messages"]
    turns = [[text], [call], [call, {"role": "tool", "content": "late"}, text]][number % 3] if calls else [text]
    if not calls and number % 3:
        turns = [text, {"role": "user", "content": "refund"}, text]
    turns[-1] = turns[-1] | ({"reasoning_content": "café first"} if reasons else {})
    row = {"messages": [*support.chat(system=system)["messages"], question, *turns]}
    return row | ({"tools": [{"type": "function", "function": FINDER}]} if calls else {})


@dataclass(frozen=True)
class Kind:
    template: str
    reasoning_rows: int = 0  # of three
    calls: bool = False
    system: str | None = None

    def train(self, folder, *flags):
        rows = [_row(number, number < self.reasoning_rows, self.calls, self.system) for number in range(3)]
        stop = tiny.tokenizer(self.template).eos_token
        family = (
            "llama" if self.template.startswith(("llama", "deepseek", "glm")) else "qwen2"
        )  # that keeps their tokenizers
        base = tiny.save_model(folder / "base", family, self.template, stop, max_position_embeddings=4096)
        sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
        settings = results.read(base / "generation_config.json") | sampling
        (base / "generation_config.json").write_text(json.dumps(settings))
        return Trained(results.finished(base, folder, "lora", "--eval_fraction", 0, *flags, rows=rows), rows)


KINDS = {
    "qwen2": Kind("qwen2", calls=True),
    "qwen2.5": Kind("qwen2_5"),
    "qwen2.5-tools": Kind("qwen2_5", calls=True, system=HOSTILE),
    "qwen3": Kind("qwen3", system='Say "yes" {always}\n\n你好'),
    "qwen3-reasons": Kind("qwen3", 3, calls=True),
    "qwen3.5-mixed": Kind("qwen3_5_nothink", 1, calls=True),
    "qwen3.5-opens": Kind("qwen3_5_think"),
    "distilled": Kind("deepseek_r1_distill", 3),
    "deepseek": Kind("deepseekv3", 3, calls=True),
    "deepseek-direct": Kind("deepseekv3", calls=True),
    "glm": Kind("glm4moe", calls=True),
    "glm-reasons": Kind("glm4moe", 3),
    "llama3": Kind("llama3", system="thanks"),
    "llama3.1": Kind("llama3_1", calls=True),
}


@dataclass(frozen=True)
class Trained:
    run: Path
    rows: list

    def last_answers(self):
        """For each row, the ids that its last answer was trained behind, and that answer's text without its end."""
        tokenizer = model_files.load_tokenizer(str(self.run))
        closes_reasoning = results.read(self.run / "summary.json")["settings"]["closes_reasoning"]
        for row in self.rows:
            span = Encoder(tokenizer, 4096, closes_reasoning=closes_reasoning).encode(json.dumps(row)).samples[-1][-1]
            start, end = span.trained[-1]
            yield span.ids[:start], tokenizer.decode(span.ids[start : end - 1])

    def our_requests(self):
        """What `evaluate.py --endpoint` sends for each row's last answer."""
        sent = []

        def reply(_, body):
            sent.append({name: value for name, value in body.items() if name not in ("key", "model")})
            return chat_servers.completion(content="")

        rows = support.write_jsonl(self.run.parent / "again.jsonl", self.rows)
        with chat_servers.stand_in(reply) as address:
            flags = ["--endpoint", address, "--endpoint_model", "any", "--max_new_tokens", 1, "--use_cpu"]
            support.run_script(results.EVALUATE, self.run, "--data", rows, *flags)
        of_rows = [body for body in sent if body["messages"][-1]["content"] != TRIAL_QUESTION]
        by_length = sorted(of_rows, key=lambda body: len(body["messages"]))
        longest = {_without_a_system(body)[0]["content"]: body for body in by_length}
        return [longest[question] for question in sorted(longest)]


def bare(request):
    """The request as a client sends it that knows nothing of the training."""
    return {"messages": _without_a_system(request)}


def _without_a_system(request):
    return [message for message in request["messages"] if message["role"] != "system"]


def start(folder, *more, vllm="0.23.0", built_for=None, **env):
    """Runs the folder's serve.sh beside a vllm that prints its words.

    `built_for` adds vllm-ascend, with the file that its setup.py writes for "A2", "A3" or "_310P".
    """
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        support.script(home / "bin/vllm", 'printf "%s\\0" "$@"')
        support.script(home / "bin/python3", f'PYTHONPATH={home} exec {sys.executable} -S "$@"')
        (home / f"vllm-{vllm}.dist-info").mkdir()
        (home / f"vllm-{vllm}.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {vllm}\n")
        if built_for:
            (home / "vllm_ascend").mkdir()
            (home / "vllm_ascend/__init__.py").touch()
            (home / "vllm_ascend/_build_info.py").write_text(f"__device_type__ = '{built_for}'\n")
        env = {"PATH": f"{home / 'bin'}:{os.environ['PATH']}", **env}
        words = [folder / "serve.sh", *more]
        return subprocess.run(words, env=env, cwd="/", capture_output=True, text=True, check=False)


def command(folder, *more, **options):
    """The words that the folder's serve.sh gives to vllm."""
    ended = start(folder, *more, **options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.split("\0")[:-1]

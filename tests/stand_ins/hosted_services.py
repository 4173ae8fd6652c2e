"""Stand-ins for the servers that users ask, each with the quirks that its maker's source or manual gives.

Each answers with the question and "!". While it thinks, its reasoning takes 100 tokens first.
"""

from ascend_recipes.answers.generation.endpoint import TRIAL_QUESTION
from tests.stand_ins.chat_servers import completion, stand_in

_REASONING_TOKENS = 100


def asked_in(body):
    return body["messages"][-1]["content"]


def error(status, message, code=None):
    return status, {"error": {"message": message, "type": code or "invalid_request_error", "param": None, "code": code}}


class Service:
    """`balance` is the number of rows that it will still answer. `bodies` has every request but the trials."""

    reasoning_field = "reasoning_content"

    def __init__(self, balance=10**9):
        self.balance, self.bodies, self.answered = balance, [], []

    def running(self):
        return stand_in(self.reply)

    def reply(self, path, body):
        if path.endswith("/models"):
            return 200, {"object": "list", "data": self.models()}
        is_trial = asked_in(body) == TRIAL_QUESTION
        if not is_trial:
            self.bodies.append(body)
        if quirk := self.quirk(body):
            return quirk
        if not is_trial:
            self.balance -= 1
            self.answered.append(asked_in(body))
        if not self.thinks(body):
            return completion(content=asked_in(body) + "!")
        if body["max_tokens"] <= _REASONING_TOKENS:
            return completion("length", content=None, **{self.reasoning_field: "Let me"})
        return completion(content=asked_in(body) + "!", **{self.reasoning_field: "Let me see."})

    def models(self):
        return [{"id": "big"}]

    def quirk(self, body):
        return None

    def thinks(self, body):
        return False


class VLLM(Service):
    """vLLM 0.23 with Qwen3, by `entrypoints/openai/chat_completion/protocol.py`. It ignores unknown fields."""

    reasoning_field = "reasoning"

    def thinks(self, body):
        return body.get("chat_template_kwargs", {}).get("enable_thinking", body.get("reasoning_effort") != "none")


class Ollama(Service):
    """By `openai/openai.go` and `server/routes.go`. It has no `chat_template_kwargs`, and thinks unless told."""

    reasoning_field = "reasoning"

    def thinks(self, body):
        return body.get("reasoning_effort") != "none"


class DashScope(Service):
    """Alibaba Cloud's Model Studio with an open Qwen3, by its page of error codes. All three errors come with 400."""

    def quirk(self, body):
        if self.balance <= 0:
            return error(400, "Access denied, please make sure your account is in good standing.", "Arrearage")
        if body.get("enable_thinking", True):
            message = "parameter.enable_thinking must be set to false for non-streaming calls"
            return error(400, message, "invalid_parameter_error")
        if "forbidden" in asked_in(body):
            return error(400, "Input data may contain inappropriate content.", "DataInspectionFailed")
        return None


class DeepSeek(Service):
    """By its guide to thinking, whose efforts don't include "none", and its status for an empty account."""

    def __init__(self, balance=10**9, overloaded=0):
        super().__init__(balance)
        self.overloaded = overloaded

    def quirk(self, body):
        if self.balance <= 0:
            return error(402, "Insufficient Balance")
        if body.get("reasoning_effort") == "none":
            return error(400, "unknown variant `none`")
        if "forbidden" in asked_in(body):
            return completion("content_filter", content="The first step is to")
        if self.overloaded and asked_in(body) != TRIAL_QUESTION:
            self.overloaded -= 1
            return completion("insufficient_system_resource", content="The first step is to")
        return None

    def thinks(self, body):
        return body.get("thinking", {}).get("type") != "disabled"


class MindIE(Service):
    """With one adapter, by `http_handler.cpp` and `single_llm_pnd_req_handler.cpp`. A letter counts as a token."""

    def models(self):
        return [{"id": "base", "parent": "null"}, {"id": "big", "parent": "base"}]

    def quirk(self, body):
        if len(asked_in(body)) > 2048:
            return 424, {"error": "The input is longer than 2048", "error_type": "Generation Error"}
        return None


class Strict(Service):
    """Refuses any field beyond the API's own, as `transformers serve` does in `cli/serving/utils.py`."""

    def quirk(self, body):
        if unknown := body.keys() - {"model", "messages", "max_tokens", "temperature", "logprobs", "key"}:
            return 422, {"detail": f"Unexpected fields in the request: {unknown}"}
        return None

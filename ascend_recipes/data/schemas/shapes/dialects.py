"""Each tool's names for the same things. To read a new dialect, add its names here."""


def _by_alias(table: dict[str, str]) -> dict[str, str]:
    return {alias: meaning for meaning, aliases in table.items() for alias in aliases.split()}


ROLES = _by_alias(
    {
        "system": "system developer 系统",
        "user": "user human prompter 用户 客户",
        "assistant": "assistant gpt bot ai model chatgpt 助手 客服",
        "call": "function_call tool_call",
        "tool": "tool observation function tool_response function_response ipython",
    }
)

# The keys of a message, by what they mean.
MESSAGE_KEYS = _by_alias(
    {
        "role": "role from speaker",
        "content": "content value text parts refusal",
        "reasoning": "reasoning_content reasoning thinking",
        "calls": "tool_calls function_call",
        "tools": "tools functions",  # GLM has them on the system message
        # With 0 or false, the answer is only context. OpenAI and Qianfan write the first; ms-swift and ChatGLM3 the
        # next two; Volcengine, Bailian and LLaMA-Factory `loss_weight`; Axolotl the next two; and XTuner the last.
        "trained": "weight loss loss_scale loss_weight train training output_with_loss",
        "masked": "masked",  # torchtune: the same, the other way round
        "chosen": "chosen",  # Volcengine and Qianfan have a preference pair inside the last turn
        "rejected": "rejected",
        "name": "name",  # of a speaker or a tool
        "arguments": "arguments parameters args",  # of a call that is a turn of its own
        "observation": "observation",  # ChatGLM3 has a call and its result in one turn
        "metadata": "metadata",  # ChatGLM3 and GLM-4: the tool that an answer calls
        "finish": "finish_reason",
        "harmless": """id message_id tool_call_id call_id index turn turn_id timestamp time created created_at model
            language lang eot ipython annotations meta""",
    }
)

# The types of the parts that a message's content may be a list of, and the keys that hold a part's value.
PART_TYPES = _by_alias(
    {
        "text": "text input_text output_text refusal",
        "reasoning": "reasoning thinking",
        "call": "tool_call tool_calls tool_use",
        "result": "tool_result",
        "tools": "tools",
        "media": "image image_url input_image audio audio_url input_audio video video_url file",
    }
)
PART_VALUES = ("text", "value", "content", "thinking", "refusal")
# An answer with one of these keys is made of parts in a dialect that we don't read, and is no JSON to learn.
ONLY_IN_A_PART = (
    "content_type",
    "image",
    "audio",
    "video",
    "functionCall",
    "inlineData",
    "toolUse",
    "reasoningContent",
)
HARMLESS_IN_A_PART = ("type", "id", "tool_use_id", "signature", "cache_control", "annotations", "is_error")

CALL_ARGUMENTS = ("arguments", "parameters", "args", "input")
HARMLESS_IN_A_CALL = ("type", "id", "index", "call_id")


# The keys of a turn that holds a question and its answer together.
EXCHANGES = (
    ("human", "assistant"),  # Firefly
    ("input", "output"),  # XTuner
    ("prompt", "response"),  # Qianfan
    ("context", "target"),  # ModelArts
    ("human", "moss"),  # MOSS
    ("user", "assistant"),  # Qianfan, as are the next two
    ("user", "chosen"),
    ("user", "rejected"),
    ("user", "bot"),
    ("question", "answer"),
    ("query", "response"),
    ("instruction", "output"),
)

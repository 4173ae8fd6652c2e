"""A plugin that gives ms-swift a template for SmolVLM. Its own for Idefics3 has Llama 3's tokens written into it."""

from swift.template import Template, TemplateMeta, register_template


class SmolVlmTemplate(Template):
    def _encode(self, inputs):
        encoded = super()._encode(inputs)
        ids, labels = encoded["input_ids"], encoded["labels"]
        shown = self.processor(text="<image>", images=inputs.images, return_tensors="pt", add_special_tokens=False)
        mark, tokens = ids.index(self.tokenizer.convert_tokens_to_ids("<image>")), shown["input_ids"][0].tolist()
        return encoded | {
            "input_ids": ids[:mark] + tokens + ids[mark + 1 :],
            "labels": labels[:mark] + [-100] * len(tokens) + labels[mark + 1 :],
            "pixel_values": shown["pixel_values"],
        }


register_template(
    TemplateMeta(
        "smolvlm",
        prefix=["<|im_start|>"],
        prompt=["User:{{QUERY}}<end_of_utterance>\nAssistant:"],
        chat_sep=["<end_of_utterance>\n"],
        suffix=["<end_of_utterance>"],
        template_cls=SmolVlmTemplate,
    )
)

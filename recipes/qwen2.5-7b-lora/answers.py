"""What the recipe prints once the model is saved: one held-out prompt, answered before and after training."""

from peft import PeftModel

from common import recipe

MOST_TOKENS = 64


def compare(model: PeftModel, inputs: recipe.Inputs) -> None:
    recipe.show_an_answer(model, inputs, MOST_TOKENS)

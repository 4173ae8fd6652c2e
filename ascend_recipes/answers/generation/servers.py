"""The server that a tool's flags name."""

from argparse import Namespace

from ascend_recipes.answers.generation.endpoint import Endpoint
from ascend_recipes.base.console import UserError


def connect(options: Namespace, with_confidence: bool = True) -> Endpoint | None:
    """Return the server of --endpoint, once it has answered a trial request, or None without that flag."""
    if options.endpoint:
        model, body = options.endpoint_model, options.endpoint_body
        return Endpoint(options.endpoint, model, options.batch_size, with_confidence, body)
    if options.endpoint_body:
        raise UserError("--endpoint_body is for a server. Name that with --endpoint, or leave the flag out.")
    return None

import re

from dstackd.core.errors import Refused
from runs.proxy.template_process import environment
from runs.specs.chat_models import OpenAiModel, TgiModel

MAX_TEMPLATE_LENGTH = 64 * 1024


def check_model(model: OpenAiModel | TgiModel | None) -> None:
    """Refuse a `model` that the proxy could not serve."""
    if isinstance(model, OpenAiModel) and not re.fullmatch(r"|/[\w./~%:@-]*", model.prefix, re.ASCII):
        raise Refused("The model's `prefix` must be a path such as /v1.")
    if not isinstance(model, TgiModel):
        return
    if not model.chat_template or not model.eos_token:
        raise Refused(
            "A model with `format: tgi` needs `chat_template` and `eos_token`. Copy them from its "
            "tokenizer_config.json, or use `format: openai`, which TGI also speaks."
        )
    if len(model.chat_template) > MAX_TEMPLATE_LENGTH:
        raise Refused(f"The model's `chat_template` is over {MAX_TEMPLATE_LENGTH:,} characters. Shorten it.")
    from jinja2 import TemplateSyntaxError

    try:
        environment().parse(model.chat_template)  # Compiling it would already work out its constants.
    except TemplateSyntaxError as error:
        raise Refused(
            f"The model's `chat_template` is not valid Jinja, in line {error.lineno}: {error.message}"
        ) from None
    except (RecursionError, ValueError):
        raise Refused(
            "The model's `chat_template` nests too deeply, or has too long a number. Simplify it."
        ) from None

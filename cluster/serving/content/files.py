"""Files that a message holds. Text goes into the prompt, and any other kind is refused by name."""

import base64
from typing import Any

from memplane.wire.errors import ApiError

Block = dict[str, Any]
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/x-yaml")


def refusal(where: str, what: object, fix: str = "Send it as text, or leave it out") -> ApiError:
    return ApiError(400, f"`{where}` is {str(what)[:200]}, which cannot be put before the model. {fix}.", param=where)


def decode_text(where: str, media_type: object, data: object) -> str:
    if not str(media_type).lower().startswith(_TEXT_TYPES):
        raise refusal(where, f"a file of type {media_type}", "Send its text, or store it with `memplane memory add`")
    try:
        return base64.b64decode(str(data), validate=True).decode("utf-8-sig")
    except ValueError:
        raise refusal(where, "a file that is not UTF-8 in base64", "Encode it so") from None


def titled(text: str, **labels: object) -> str:
    """After a line for each label that has a value."""
    lines = [f"{name.capitalize()}: {value}\n" for name, value in labels.items() if value]
    return "".join(lines) + text

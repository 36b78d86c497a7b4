"""What the protocols' content blocks have in common: finding them, refusing them, and reading a file in one."""

import base64
from collections.abc import Iterator
from typing import Any

from memplane.wire.errors import ApiError

Block = dict[str, Any]
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/x-yaml")


def objects(holder: Block, field: str, where: str = "") -> Iterator[tuple[str, Block]]:
    values = holder.get(field)
    for index, value in enumerate(values if isinstance(values, list) else ()):
        if isinstance(value, dict):
            yield f"{where}{field}.{index}", value


def quoted(value: object) -> str:
    """For the caller's own words in an error. The request's record leaves out what stands in quotation marks."""
    return repr(str(value)[:100])


def refusal(where: str, what: str, fix: str = "Send it as text, or leave it out") -> ApiError:
    return ApiError(400, f"`{where}` is {what}, which cannot be put before the model. {fix}.", param=where)


def decode_text(where: str, media_type: object, data: object) -> str:
    if not str(media_type).lower().startswith(_TEXT_TYPES):
        raise refusal(
            where, f"a file of type {quoted(media_type)}", "Send its text, or store it with `memplane memory add`"
        )
    try:
        return base64.b64decode(str(data), validate=True).decode("utf-8-sig")
    except ValueError:
        raise refusal(where, "a file that is not UTF-8 in base64", "Encode it so") from None


def titled(text: str, **labels: object) -> str:
    """After a line for each label that has a value."""
    lines = [f"{name.capitalize()}: {value}\n" for name, value in labels.items() if value]
    return "".join(lines) + text

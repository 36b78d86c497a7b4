"""Names in Cedar's own syntax."""

# In a request, Cedar takes no other spelling of these.
_ESCAPES = {"\\": r"\\", '"': r"\"", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\0": r"\0"}


def entity(kind: str, name: str) -> str:
    """Whatever the name holds, it stays a name."""
    return f'{kind}::"{"".join(map(_escaped, name))}"'


def _escaped(char: str) -> str:
    return _ESCAPES.get(char) or (char if char.isprintable() else f"\\u{{{ord(char):x}}}")

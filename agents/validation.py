"""Checks a value against a JSON Schema. No `$ref` is fetched, and a check that cannot be made is a failed one."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError, ValidationErrorKind

from memplane.agents.patterns import LINEAR, Matcher, Undecided, with_ascii_spaces
from memplane.agents.schemas import Schema, path_of

Check = Callable[[Any, Any], str | None]
"""Takes a keyword's setting and a value. Says what is wrong with the value, if anything is."""

# A tool's schema that names no draft is read as the first of these in which it is valid.
_UNNAMED_DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft201909Validator,
    jsonschema_rs.Draft4Validator,
)


def violation(schema: Schema, value: Any, keywords: Mapping[str, Check] | None = None) -> str | None:
    """How the value breaks a schema of ours or the operator's, or None if it fits. Formats bind, and \\s is ASCII."""
    return _Validator(schema, keywords or {}, is_ours=True).violation(value)


def tool_violation(schema: Schema, value: Any) -> str | None:
    """The same for a tool's own schema, whose draft says whether formats are enforced."""
    return _Validator(schema, {}).violation(value)


def fitting(schema: Schema, values: Iterable[Any]) -> list[Any]:
    """Those that are not known to break it."""
    validator = _Validator(schema, {})
    return [value for value in values if not validator.refuses(value)]


def why_unusable(schema: Schema) -> str | None:
    """Why no value can be checked against it."""
    return _Validator(schema, {}).problem


class _Validator:
    def __init__(self, schema: Schema, keywords: Mapping[str, Check], *, is_ours: bool = False) -> None:
        self._is_ours = is_ours
        self.problem: str | None = None
        self._validator: jsonschema_rs.Validator | None = None
        self._failures: list[BaseException] = []
        self._matcher = Matcher()
        checks = {**keywords, "pattern": self._mismatch}
        classes = {name: _keyword(check, self._failures) for name, check in checks.items()}
        builders: Iterable[Any] = [jsonschema_rs.validator_for] if "$schema" in schema else _UNNAMED_DRAFTS
        problems = []
        for build in builders:
            try:
                self._validator = build(
                    schema, offline=True, keywords=classes, pattern_options=LINEAR, validate_formats=is_ours or None
                )
                return
            except (ValueError, jsonschema_rs.ReferencingError) as error:
                problems.append(getattr(error, "message", str(error)))
        self.problem = _clipped(problems[0])

    def violation(self, value: Any) -> str | None:
        if self._validator is None:
            return f"it cannot be checked, since the schema is not usable: {self.problem}"
        self._failures.clear()
        message = None
        steps: list[str | int] = []
        try:
            self._validator.validate(value)
        except ValidationError as error:
            telling = _most_telling(error)
            message = telling.message
            steps = telling.instance_path
        for failure in self._failures:
            if not isinstance(failure, Undecided):
                raise failure
            message = f"it cannot be checked, since {failure}"
        return message and _clipped(message) + (f" at {path_of(steps)}" if steps else "")

    def refuses(self, value: Any) -> bool:
        self._failures.clear()
        return self._validator is not None and not self._validator.is_valid(value) and not self._failures

    def _mismatch(self, pattern: str, value: Any) -> str | None:
        meant = with_ascii_spaces(pattern) if self._is_ours else pattern
        fits = not isinstance(value, str) or self._matcher.matches(meant, value)
        return None if fits else f"does not match {pattern!r}"


def _keyword(check: Check, failures: list[BaseException]) -> type[Any]:
    """The library takes any exception for a mismatch, which `not` would turn into a pass. So it goes to `failures`."""

    class Keyword:
        def __init__(self, parent_schema: Schema, value: Any, schema_path: list[str | int]) -> None:
            self._setting = value

        def validate(self, instance: Any) -> None:
            if failures:
                return
            try:
                problem = check(self._setting, instance)
            except BaseException as error:
                failures.append(error)
                raise
            if problem:
                raise ValueError(f"{instance!r} {problem}")

    return Keyword


def _most_telling(error: ValidationError) -> ValidationError:
    """Of a choice in which only one branch has the value's type, that branch's error."""
    if not isinstance(error.kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
        return error
    near = [
        branch[0]
        for branch in error.kind.context
        if not any(each.kind.name == "type" and each.instance_path == error.instance_path for each in branch)
    ]
    return _most_telling(near[0]) if len(near) == 1 else error


def _clipped(message: str) -> str:
    return message if len(message) <= 200 else f"{message[:60]} ... {message[-120:]}"

"""Validating a config's fields with pydantic, with errors that name the setting."""

from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Annotated, Any

import pydantic

from rlhf.errors import UserError

# In a recipe's terms, where pydantic's message is in Python's.
EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping",
    "dataclass_exact_type": "a mapping of its keys (in Python, {class_name}(...))",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:.10g}",
}


def bounded(default: float | None, **bounds: float) -> Any:
    """A field for a finite number within pydantic's `gt`, `ge` and `le`."""
    # Not as Annotated types, whose errors jsonargparse would print raw.
    return field(default=default, metadata={"bounds": {"allow_inf_nan": False, **bounds}})


@dataclass(frozen=True)
class Validated:
    """A dataclass whose fields must match their annotations and bounds. Values are never converted."""

    def __post_init__(self) -> None:
        for each in fields(self):
            try:
                _adapter(each).validate_python(value := getattr(self, each.name), strict=True)
            except pydantic.ValidationError as error:
                expected = " or ".join(dict.fromkeys(map(_expected, error.errors())))
                given = "null" if value is None else repr(value)
                raise UserError(f"{each.name} must be {expected}, not {given}.") from None


@cache
def _adapter(each: Field) -> pydantic.TypeAdapter:
    kind: Any = Annotated[each.type, pydantic.Field(**each.metadata.get("bounds", {}))]
    return pydantic.TypeAdapter(kind)


def _expected(error: Any) -> str:
    return EXPECTED.get(error["type"], "").format(**error.get("ctx", {})) or error["msg"].partition("should be ")[2]

"""The types, each with its range, that several keys share."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from rewards.user_code.loading import NAME_FORMS, is_name


def must_be(wanted: str, holds: Callable[[Any], object]) -> AfterValidator:
    """Make a range that `Field` cannot express. `wanted` completes the message "this key must be ..."."""

    def validate(value: Any) -> Any:
        if not holds(value):
            raise ValueError(wanted)
        return value

    return AfterValidator(validate)


Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, must_be("a name, not empty", bool)]
Texts = Annotated[list[str], must_be("a list of texts, none of them empty", all)]
Names = Annotated[list[str], must_be("a list of one name or more", lambda names: names and all(names))]
# The name of a verifier that was given in Python may end in # and a hash.
Verifier = Annotated[
    str, must_be(f"maths, none, or {NAME_FORMS}", lambda name: name in ("maths", "none") or is_name(name.split("#")[0]))
]

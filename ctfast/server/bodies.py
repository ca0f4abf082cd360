"""Declares the bodies of requests, and reads them from JSON."""

import json
from typing import Self

from pydantic import BaseModel, Field, SkipValidation, ValidationError

from ctfast.base import limits
from ctfast.base.errors import InputError, listing

# Nothing but a list passes, since text would be taken for the path of a file.
_ROWS = Field(max_length=limits.SERVED_STEPS, description="be a list of rows, each an object")


class TooLarge(InputError):
    """A request is past one of the server's limits."""


def _whole_number(digits: str) -> int:
    if not -(2**63) <= (number := int(digits)) < 2**63:
        raise ValueError("it has a whole number of more than 64 bits")
    return number


class Body(BaseModel, extra="forbid", strict=True):
    """A field's description says what it must be, and so also words its refusal."""

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            text = body.decode("utf-8-sig")
            found = json.loads(text, parse_int=_whole_number)
            if "\\u" in text:  # half of a surrogate pair is no letter, and no library takes it
                json.dumps(found, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body cannot be read as JSON in UTF-8: {error}") from error
        try:
            return cls.model_validate(found)
        except ValidationError as error:
            raise cls._refusal(error) from None

    @classmethod
    def _refusal(cls, error: ValidationError) -> InputError:
        fields = cls.model_fields
        fault = min(error.errors(), key=lambda x: x["type"] != "extra_forbidden")
        if not fault["loc"]:
            return InputError(f"the body must be a JSON object; it takes {listing(fields)}")
        name = str(fault["loc"][0])
        match fault["type"]:
            case "extra_forbidden":
                return InputError(f"the body has {name!r}; it takes {listing(fields)}")
            case "missing":
                return InputError(f"the body lacks {name!r}")
            case "too_long":
                count = f"{len(fault['input']):,} rows"
                return TooLarge(f"{count} pass the limit of {limits.SERVED_STEPS:,} in a request")
        return InputError(f"{name} must {fields[name].description}")


class NewRows(Body):
    """Holds one unit's rows."""

    rows: list = _ROWS


class Asked(Body):
    """Holds a question. Its options are those of `State.predict`, which checks them."""

    plans: dict = Field(description='map names to plans, as in {"name": {"treatment": 1}}')
    horizon: int = Field(
        ge=1, le=limits.HORIZON, description=f"be a whole number from 1 to {limits.HORIZON:,}"
    )
    interval: SkipValidation[float | None] = Field(None, gt=0, lt=1)
    hazards: bool = Field(False, description="be true or false")
    draws: SkipValidation[int | None] = Field(None, ge=1)
    seed: SkipValidation[int] = Field(0, ge=0)


class AskedOfHistory(Asked):
    """Holds a question, and the rows that it is about."""

    history: list = _ROWS

"""Building blocks of every YAML schema: strict sections, paths, array files and plug-ins."""

import builtins
import math
import re
from functools import cache
from importlib.metadata import entry_points
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from zoapmc.errors import JobError

MAX_UNKNOWNS = 1 << 26
MAX_LISTED_CHOICES = 40
MIN_MISSPELLED_LENGTH = 4
"""Shorter names that differ by one letter, such as kx and ky, usually mean different things."""
Shape = tuple[int, ...]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Field(allow_inf_nan=False)]


def get_base_directory(info: ValidationInfo) -> Path:
    """Return the directory of the file that is being validated."""
    return Path((info.context or {}).get("base_directory", ".")).absolute()


JobPath = Annotated[Path, AfterValidator(lambda path, info: get_base_directory(info) / path.expanduser())]
"""A path that the user gives relative to the job file. Absolute once validated."""


def format_suggestion(word: str, choices: list[str]) -> str:
    """Return a message suffix that suggests the one of `choices` that `word` misspells, or lists them.

    A name that is merely similar is not suggested, since it may mean something else: lognormal is not normal.
    """
    matches = [choice for choice in choices if _is_misspelling(word, choice)]
    if len(matches) == 1:
        return f"did you mean '{matches[0]}'?"
    listed = ", ".join(sorted(matches or choices)[:MAX_LISTED_CHOICES])
    return f"choose from {listed}" + ", ..." * (len(matches or choices) > MAX_LISTED_CHOICES)


def _is_misspelling(word: str, name: str) -> bool:
    """Return True if `word` is `name` apart from case, separators and one edit of a letter after the first.

    An edit is an insertion, a deletion, a substitution or a transposition (Damerau-Levenshtein).
    """
    word, name = (re.sub(r"[-_ ]", "", text.casefold()) for text in (word, name))
    prefix_length = _count_common_prefix(word, name)
    tails = [text[prefix_length:][::-1] for text in (word, name)]
    typed, expected = (tail[_count_common_prefix(*tails) :] for tail in tails)
    if not prefix_length or not all(map(str.isalpha, typed + expected)):
        return False
    if len(typed + expected) == 2 and len(typed) == 1:
        return len(name) >= MIN_MISSPELLED_LENGTH
    return len(typed + expected) < 2 or (len(typed) == 2 and typed == expected[::-1])


def _count_common_prefix(first: str, second: str) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


class Spec(BaseModel):
    """A section of a YAML file. Unknown keys are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(
                    f"unknown key '{key}'; {format_suggestion(str(key), list(cls.model_fields))}"
                )
        return data


class ArraySource(Spec):
    """The path of an array file, and its read options."""

    file: JobPath
    key: str | None = Field(default=None, coerce_numbers_to_str=True)
    columns: list[int | str] | int | str | None = None
    skip_rows: NonNegativeInt | None = None
    skip_footer: NonNegativeInt = 0
    skip_blanks: bool = False
    comment: str | None = None
    decimal: Literal[".", ","] | None = None
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    widths: list[PositiveInt] | PositiveInt | None = None
    encoding: str | None = None
    time_format: str | None = None
    dtype: str | None = None
    offset: NonNegativeInt = 0
    order: Literal["C", "F"] = "C"


def squeeze_shape(shape: Shape) -> Shape:
    """Return `shape` without its axes of length one, which shape comparisons ignore."""
    return tuple(n for n in shape if n != 1)


_get_entry_points = cache(lambda group: entry_points(group=group))


class Plugin(Spec):
    """A section whose `type` names an entry point in `group`: a subclass with that type's keys."""

    group: ClassVar[str]
    type: str

    @classmethod
    def lookup(cls, name: str, group: str | None = None) -> "builtins.type[Self]":
        plugins = _get_entry_points(group or cls.group)
        if name not in plugins.names:
            raise ValueError(f"unknown type '{name}'; {format_suggestion(name, list(plugins.names))}")
        return plugins[name].load()  # type: ignore[no-any-return]


S = TypeVar("S", bound=BaseModel)


def validate_spec(schema: type[S], data: Any, base_directory: Path, source: str) -> S:
    """Validate `data` against `schema`, with paths relative to `base_directory`. Errors name `source`."""
    try:
        return schema.model_validate(data, context={"base_directory": base_directory})
    except ValidationError as error:
        messages = dict.fromkeys(_format_error(data, item) for item in error.errors())
        raise JobError(f"{source}: " + "\n".join(messages)) from None


def _format_error(data: Any, error: Any) -> str:
    """Return the message of one validation `error`, located by the keys in `data`, not by union branches."""
    keys = []
    for key in error["loc"]:
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and key in range(len(data))):
            keys.append(str(key))
            data = data[key]
    if error["type"] == "missing":
        return f"{'.'.join([*keys, str(error['loc'][-1])])} is missing"
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] != "value_error" and not isinstance(data, dict):
        message += f" (got {data!r:.60})"
    return f"{'.'.join(keys)}: {message}" if keys else str(message)


def _validate_plugin(base: type[Plugin], data: Any, info: ValidationInfo, group: str | None = None) -> Plugin:
    if isinstance(data, base):
        return data
    if not isinstance(data, dict) or not isinstance(data.get("type"), str):
        raise ValueError("needs a 'type'")
    return base.lookup(data["type"], group).model_validate(data, context=info.context)


def make_plugin_validator(base: type[Plugin], group: str | None = None) -> BeforeValidator:
    """Return a validator that parses a section as the subclass of `base` that its `type` names."""
    return BeforeValidator(lambda data, info: _validate_plugin(base, data, info, group))


def _check_ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if not pair[0] < pair[1]:
        raise ValueError(f"should be [low, high] with low below high, not {list(pair)}")
    return pair


def _check_unknown_count(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_UNKNOWNS:
        raise ValueError(f"{math.prod(shape):,} unknowns are more than the limit of {MAX_UNKNOWNS:,}")
    return shape


Interval = Annotated[tuple[float, float], AfterValidator(_check_ordered)]
ShapeKey = Annotated[
    tuple[PositiveInt, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int) else value),
    AfterValidator(_check_unknown_count),
]

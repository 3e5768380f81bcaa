"""A message is a frozen dataclass, and on the wire a line of JSON. This is the one decoder."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args, get_origin

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # only mypy reads it, and Python 3.10 lacks it
    dataclass_transform = lambda **_: lambda cls: cls  # noqa: E731

T = TypeVar("T")

_BY_NAME: dict[str, type["Message"]] = {}
_ENCODER = json.JSONEncoder(default=vars, check_circular=False, separators=(",", ":"))


@dataclass_transform(frozen_default=True)
class Record:
    """Each subclass is a frozen dataclass that is quick to define.

    `dataclass` compiles each method that it generates, and every rank would pay for that at its start.
    """

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # a generated one would cost as much as a method
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}{vars(self)}"


class Message(Record):
    """A record that can be sent. Its type on the wire is its class's name, unless `name` gives another."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        _BY_NAME[name or cls.__name__] = cls
        _WIRE_NAMES[cls] = name or cls.__name__


_WIRE_NAMES: dict[type[Message], str] = {}


def encode(message: Message) -> bytes:
    return _ENCODER.encode({"type": _WIRE_NAMES[type(message)], **vars(message)}).encode() + b"\n"


def decode(line: bytes | bytearray | str, kind: type[T] = Message) -> T:  # type: ignore[assignment]
    """Raises ValueError unless the line is a message of this kind, whose fields have their declared types."""
    try:
        data = json.loads(line)
        found: Any = _BY_NAME[data["type"]] if kind is Message else kind
        return cast(T, _converter(found)(data))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("not a message") from error


@functools.cache
def _converter(kind: Any) -> Callable[[Any], Any]:
    """The function that checks a JSON value against a type, and converts it. It is built once for each type."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `X | None`
        convert = _converter(args[0])
        return lambda value: None if value is None else convert(value)
    if origin is Sequence:
        convert = _converter(args[0])
        return lambda value: tuple(map(convert, value)) if type(value) is list else _refuse(value)
    if origin in (Mapping, dict):
        convert = _converter(args[1])
        return lambda value: {key: convert(item) for key, item in value.items()}
    if origin is Literal:
        return lambda value: value if value in args else _refuse(value)
    if isinstance(kind, type) and is_dataclass(kind):
        parts = {one.name: _converter(cast(Any, one.type)) for one in fields(kind)}
        return lambda value: kind(**{name: parts[name](item) for name, item in value.items() if name in parts})
    accepted = (int, float) if kind is float else (kind,)
    return lambda value: value if type(value) in accepted else _refuse(value)


def _refuse(value: Any) -> Any:
    raise TypeError(type(value))

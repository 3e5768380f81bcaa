"""Variables that a script sets above its import of torch. The wrapper imports torch sooner, so it applies them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from .. import pyargs
from ..plan.gpus import MASKS


@contextmanager
def applied(words: Sequence[str]) -> Iterator[None]:
    """They are taken back afterwards, so that the script finds the environment that it would have found."""
    settings = leading_settings(_source(words))
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def leading_settings(source: bytes) -> dict[str, str]:
    """GPU masks are left out: the rank's GPU was chosen within the mask that the launch had."""
    if b"environ" not in source:
        return {}
    import ast

    settings: dict[str, str] = {}
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse(source).body:
            match statement:
                case ast.Import() | ast.ImportFrom() if " torch" in ast.unparse(statement).partition(" import ")[0]:
                    break
                case ast.Assign([ast.Subscript(target, ast.Constant(str(name)))], ast.Constant(str(value))):
                    pass
                case ast.Expr(
                    ast.Call(ast.Attribute(target, "setdefault"), [ast.Constant(str(name)), ast.Constant(str(value))])
                ):
                    value = settings.get(name, os.environ.get(name, value))
                case _:
                    continue
            if ast.unparse(target) in ("os.environ", "environ") and name.isidentifier() and name not in MASKS:
                settings[name] = value.partition("\0")[0]
    return settings


def _source(words: Sequence[str]) -> bytes:
    parsed = pyargs.parse(words)
    if parsed and parsed.kind == "script" and os.path.isfile(parsed.target):
        with suppress(OSError), open(parsed.target, "rb") as file:
            return file.read()
    return os.fsencode(parsed.target) if parsed and parsed.kind == "code" else b""

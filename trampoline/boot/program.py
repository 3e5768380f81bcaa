"""Running the program as the interpreter itself would have."""

import builtins
import importlib.machinery
import importlib.util
import marshal
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from .. import pyargs

_boot_main = sys.modules["__main__"]  # kept, since its code is still running


def load(argv0: str, words: Sequence[str]) -> Callable[[], object]:
    """Set up `sys` and `__main__`, and compile: a typing error need not wait for torch."""
    parsed = pyargs.parse(words)
    assert parsed
    main: Any = ModuleType("__main__")
    main.__loader__, main.__builtins__ = importlib.machinery.BuiltinImporter, builtins
    if "__annotations__" in vars(_boot_main):
        main.__annotations__ = {}
    sys.modules["__main__"] = main
    sys.orig_argv = [argv0, *words]
    sys.argv = [{"module": "-m", "code": "-c"}.get(parsed.kind, parsed.target), *parsed.args]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what python -m calls

    if parsed.kind == "module":
        _put_first(os.getcwd())
        return partial(run_module, parsed.target)
    if parsed.kind == "code":
        _put_first("")
        code = compile(parsed.target, "<string>", "exec", dont_inherit=True)
    elif parsed.kind == "stdin":
        _put_first("")
        main.__file__, main.__cached__ = "<stdin>", None
        code = compile(b"" if os.isatty(0) else sys.stdin.buffer.read(), "<stdin>", "exec", dont_inherit=True)
    else:
        path = os.getcwd() if parsed.target in ("", ".") else os.path.join(os.getcwd(), parsed.target)
        if _is_importable(path):
            sys.path.insert(0, path)
            return partial(run_module, "__main__", alter_argv=False)
        _put_first(os.path.dirname(os.path.realpath(path)))
        code = _compile_script(main, path, skip_first_line="-x" in parsed.flags)
    return partial(exec, code, vars(main))


def _put_first(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path.insert(0, folder)


def _is_importable(path: str) -> bool:
    """Whether the path is a folder or a zip file."""
    for hook in sys.path_hooks:
        try:
            hook(path)
        except ImportError:
            continue
        return True
    return False


def _compile_script(main: Any, path: str, skip_first_line: bool) -> CodeType:
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        raise SystemExit(2) from None
    main.__file__, main.__cached__ = path, None
    if source.startswith(importlib.util.MAGIC_NUMBER):
        main.__loader__ = importlib.machinery.SourcelessFileLoader("__main__", path)
        code: CodeType = marshal.loads(source[16:])
        return code
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    if skip_first_line:
        source = b"\n" + source.partition(b"\n")[2]
    return compile(source, path, "exec", dont_inherit=True)

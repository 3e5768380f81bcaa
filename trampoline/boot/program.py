"""Running the program as the interpreter itself would have."""

import builtins
import ctypes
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
_main = ModuleType("__main__")


def install_main() -> None:
    """Call it before torch is imported: multiprocessing, dill and pdb keep the `__main__` that they first find."""
    sys.modules["__main__"] = _main


def load(argv0: str, words: Sequence[str]) -> Callable[[], object]:
    """Set up `sys`, and compile: a typing error need not wait for torch. The result runs the program."""
    parsed = pyargs.parse(words)
    assert parsed
    sys.orig_argv = [argv0, *words]
    sys.argv = [{"module": "-m", "code": "-c"}.get(parsed.kind, parsed.target), *parsed.args]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what python -m calls

    if parsed.kind == "module":
        _put_first(os.getcwd())
        return partial(_run, partial(run_module, parsed.target))
    if parsed.kind == "code":
        _put_first("")
        return partial(_run, compile(_as_command(parsed.target), "<string>", "exec", dont_inherit=True))
    if parsed.kind == "stdin":
        _put_first("")
        code = compile(b"" if os.isatty(0) else sys.stdin.buffer.read(), "<stdin>", "exec", dont_inherit=True)
        return partial(_run, code, __file__="<stdin>", __cached__=None)
    path = os.getcwd() if parsed.target in ("", ".") else os.path.join(os.getcwd(), parsed.target)
    if _is_importable(path):
        sys.path.insert(0, path)
        return partial(_run, partial(run_module, "__main__", alter_argv=False))
    _put_first(os.path.dirname(os.path.realpath(path)))
    code, loader = _compile_script(path, skip_first_line="-x" in parsed.flags)
    return partial(_run, code, __file__=path, __cached__=None, __loader__=loader("__main__", path))


def _run(program: CodeType | Callable[[], object], **attributes: object) -> None:
    for frozen in map(ctypes.py_object, (_main, vars(_main))):  # left to `gc.freeze`, globals are never finalized
        ctypes.pythonapi.PyObject_GC_UnTrack(frozen)
        ctypes.pythonapi.PyObject_GC_Track(frozen)
    if "__annotations__" in vars(_boot_main):
        _main.__annotations__ = {}
    vars(_main).update({"__loader__": importlib.machinery.BuiltinImporter, "__builtins__": builtins}, **attributes)
    if isinstance(program, CodeType):
        exec(program, vars(_main))
    else:
        program()


def _as_command(text: str) -> str:
    if sys.version_info >= (3, 14):
        from textwrap import dedent

        return dedent(text)
    return text


def _put_first(directory: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path.insert(0, directory)


def _is_importable(path: str) -> bool:
    """Whether the path is a directory or a zip file."""
    for hook in sys.path_hooks:
        try:
            hook(path)
        except ImportError:
            continue
        return True
    return False


def _compile_script(path: str, skip_first_line: bool) -> tuple[CodeType, Any]:
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        raise SystemExit(2) from None
    if source.startswith(importlib.util.MAGIC_NUMBER):
        return marshal.loads(source[16:]), importlib.machinery.SourcelessFileLoader
    if skip_first_line:
        source = b"\n" + source.partition(b"\n")[2]
    return compile(source, path, "exec", dont_inherit=True), importlib.machinery.SourceFileLoader

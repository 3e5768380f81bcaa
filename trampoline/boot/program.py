"""Running the program as the interpreter itself would have."""

import builtins
import importlib.machinery
import importlib.util
import marshal
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from ..plan import pyargs

_boot_main = sys.modules["__main__"]  # kept, since its code is still running
_main = ModuleType("__main__")


class Program:
    """The program that a Python command line names. Making it sets up `sys` as Python would have."""

    def __init__(self, argv0: str, words: Sequence[str]) -> None:
        parsed = pyargs.parse(words)
        assert parsed
        self.kind, self.target, self._flags = parsed.kind, parsed.target, parsed.flags
        sys.modules["__main__"] = _main  # multiprocessing, dill and pdb keep the one that they first find
        sys.orig_argv = [argv0, *words]
        sys.argv = [{"module": "-m", "code": "-c"}.get(self.kind, self.target), *parsed.args]
        self.directory = os.getcwd()  # where its own modules are looked for first
        self._source: bytes | None = None
        if self.kind != "script":
            _put_first(self.directory if self.kind == "module" else "")
            return
        self.target = os.getcwd() if self.target in ("", ".") else os.path.join(os.getcwd(), self.target)
        if _is_importable(self.target):
            self.kind, self.directory = "directory", self.target
            sys.path.insert(0, self.target)
        else:
            self.directory = os.path.dirname(os.path.realpath(self.target))
            _put_first(self.directory)

    @property
    def filename(self) -> str:
        """The name that its code has in a traceback. Empty for a module or a directory."""
        return {"script": self.target, "code": "<string>", "stdin": "<stdin>"}.get(self.kind, "")

    @property
    def is_command(self) -> bool:
        return self.kind == "script" and os.path.basename(self.directory) == "bin" and not self.target.endswith(".py")

    def source(self) -> bytes:
        """The text of the code in `filename`. That of a pipe, which can be read only once, is empty until `load`."""
        if self._source is not None:
            return self._source
        if self.kind == "script" and os.path.isfile(self.target) and "-x" not in self._flags:
            with suppress(OSError), open(self.target, "rb") as file:
                return file.read()
        return os.fsencode(_as_command(self.target)) if self.kind == "code" else b""

    def load(self) -> Callable[[], object]:
        """Compile it, so that a typing error need not wait for MPI. The result runs the program."""
        run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what python -m calls
        if self.kind == "module":
            return partial(_run, partial(run_module, self.target))
        if self.kind == "directory":
            return partial(_run, partial(run_module, "__main__", alter_argv=False))
        if self.kind == "code":
            return partial(_run, compile(_as_command(self.target), "<string>", "exec", dont_inherit=True))
        if self.kind == "stdin":
            self._source = b"" if os.isatty(0) else sys.stdin.buffer.read()
            code = compile(self._source, "<stdin>", "exec", dont_inherit=True)
            return partial(_run, code, __file__="<stdin>", __cached__=None)
        self._source = _read_script(self.target, skip_first_line="-x" in self._flags)
        code, loader = _compile_script(self.target, self._source)
        return partial(_run, code, __file__=self.target, __cached__=None, __loader__=loader("__main__", self.target))


def _run(program: CodeType | Callable[[], object], **attributes: object) -> None:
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


def _read_script(path: str, skip_first_line: bool) -> bytes:
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        raise SystemExit(2) from None
    return b"\n" + source.partition(b"\n")[2] if skip_first_line else source


def _compile_script(path: str, source: bytes) -> tuple[CodeType, Any]:
    if source.startswith(importlib.util.MAGIC_NUMBER):
        return marshal.loads(source[16:]), importlib.machinery.SourcelessFileLoader
    return compile(source, path, "exec", dont_inherit=True), importlib.machinery.SourceFileLoader

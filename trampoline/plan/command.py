"""Finding the user's command, telling whether it is a Python program, and becoming it."""

import errno
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from ..errors import WINDOWS_LINE_ENDS, LaunchError
from . import prefixes, pyargs

BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "boot", "main.py")

_LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate launch", "accelerate-launch", "accelerate.commands.launch"),
    *("deepspeed", "deepspeed.launcher.runner", "deepspeed.launcher.launch", "fabric run"),
)
_PYTHON = re.compile(r"(python|pypy)[0-9.]*[dmt]*")
# What pip writes where the interpreter's path is too long for "#!", or has a space.
_PIP_PREAMBLE = re.compile(r"""#!/bin/sh\n'''exec' (?:"(.+?)"|'(.+?)'|(\S+)) "\$0" "\$@"\n""")


@dataclass(frozen=True)
class Command:
    """The user's command, and where its Python begins if it has one."""

    argv: tuple[str, ...]
    path: str
    interpreter: tuple[str, ...] = ()  # for a Python program, the words that start its Python
    python_args: tuple[str, ...] = ()  # and the words that this Python would get
    forks: bool = False  # a command before the Python stays as its parent

    @property
    def boots(self) -> bool:
        """Whether it is a Python program that boot can run."""
        return bool(self.interpreter) and not self.launcher

    @property
    def launcher(self) -> str | None:
        """The name of the program, if it is one that starts ranks of its own."""
        parsed = pyargs.parse(self.python_args) if self.interpreter else None
        words = (parsed.target, *parsed.args) if parsed else prefixes.split(self.argv)[1]
        line = " ".join([os.path.basename(words[0]), *words[1:2], ""])
        return next((name for name in _LAUNCHERS if line.startswith(f"{name} ")), None)

    @property
    def name(self) -> str:
        """The script or module, without its arguments."""
        parsed = pyargs.parse(self.python_args) if self.interpreter else None
        if os.path.basename(self.argv[0]) in ("sh", "bash", "zsh") and self.argv[1:] and os.path.isfile(self.argv[1]):
            return os.path.basename(self.argv[1])
        return os.path.basename(parsed.target if parsed and parsed.kind in ("script", "module") else self.argv[0])

    def wrapped(self, words: Sequence[str], fields: Mapping[str, object]) -> "Command":
        """The command with a profiler just before its Python. Other braces, such as nsys's %q{VAR}, stay."""
        pattern = "|".join(rf"\{{{name}\}}" for name in fields)
        tool = [re.sub(pattern, lambda found: str(fields[found[0][1:-1]]), word) for word in words]
        path = shutil.which(tool[0])
        if not (path or self.forks):
            raise LaunchError(
                f"--wrap: {tool[0][:80]!r}: command not found.", "check the name and PATH on each node", 127
            )
        interpreter = (*self.interpreter[:-1], *tool, self.interpreter[-1]) if self.interpreter else ()
        return replace(self, argv=(*tool, *self.argv), path=path or tool[0], interpreter=interpreter, forks=True)

    def for_local_rank(self, local_rank: int) -> "Command":
        """The command with torchrun's one macro, ${local_rank}, filled in."""

        def fill(words: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(re.sub(r"\$\{local_rank\}|\$local_rank\b", str(local_rank), word) for word in words)

        return replace(self, argv=fill(self.argv), python_args=fill(self.python_args))

    def with_arguments(self, words: Sequence[str]) -> "Command":
        """The command with more arguments for the program."""
        return replace(self, argv=(*self.argv, *words), python_args=(*self.python_args, *words))

    def through_boot(self) -> list[str]:
        """The words that start boot in the program's place. It gets the original words to read for itself."""
        parsed = pyargs.parse(self.python_args)
        assert parsed
        flags = list(parsed.flags)
        if parsed.kind == "stdin" and os.isatty(0):
            flags.append("-i")
        return [*self.interpreter, *flags, BOOT, *self.python_args]


def find(argv: Sequence[str]) -> Command:
    """Looks the command up as a shell would, and raises what a shell would say if it cannot be run."""
    name = argv[0]
    path = name if "/" in name else shutil.which(name) or shutil.which(name, os.F_OK)
    if not path or not os.path.exists(path):
        _refuse_windows_line_end(name)
        hint = f"python {name}" if name.endswith(".py") else "its full path"
        raise LaunchError(f"{name!r}: command not found.", f"check the name and PATH, or write {hint}", 127)
    if os.path.isdir(path) or not os.access(path, os.X_OK):
        raise LaunchError(f"{name!r} is not an executable file.", "chmod +x it, or name its interpreter first", 126)
    prefix, (program, *rest), forks = prefixes.split(argv)
    # A prefix may give the program another PATH, so only a path is sure to mean the same file there.
    has_own_path = forks or any(word.startswith("PATH=") for word in prefix)
    script = program if "/" in program else None
    if not script and not has_own_path:
        script = shutil.which(program)
    interpreter: list[str] = []
    args: list[str] = []
    if _is_python(program):
        interpreter = [program]
    elif script:
        interpreter, args = _shebang(script)
    if interpreter and (has_own_path or shutil.which(interpreter[-1])) and (parsed := pyargs.parse([*args, *rest])):
        if parsed.kind in ("script", "module") and not os.path.exists(parsed.target):
            _refuse_windows_line_end(parsed.target)
        return Command(tuple(argv), path, (*prefix, *interpreter), (*args, *rest), forks)
    return Command(tuple(argv), path)


def _refuse_windows_line_end(name: str) -> None:
    if name.endswith("\r"):
        raise LaunchError(f"{name!r} was not found: {WINDOWS_LINE_ENDS}", status=127)


def default_python() -> str:
    """The Python for a script that names none: the wrapper's own if torch is installed there, else the active one.

    A torch on PYTHONPATH is the active Python's, which may be of another version.
    """
    from importlib.util import find_spec

    torch = find_spec("torch")
    borrowed = [
        os.path.join(os.path.abspath(one), "torch", "") for one in os.getenv("PYTHONPATH", "").split(":") if one
    ]
    if torch and torch.origin and not torch.origin.startswith(tuple(borrowed)):
        return sys.executable
    return shutil.which("python3") or shutil.which("python") or sys.executable


def execute(argv: list[str], path: str | None = None) -> NoReturn:
    """Becomes the command. `path` is its file, where that is known."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores both, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    try:
        try:
            os.execvp(path or argv[0], argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC or not path or "\0" in _head(path).partition("\n")[0]:
                raise
            os.execv("/bin/sh", ["/bin/sh", path, *argv[1:]])  # a script without "#!", as execvp(3) runs it
    except FileNotFoundError:
        fix = "correct its #! line; a line end from Windows also causes this"
        raise LaunchError(f"the interpreter of {argv[0]!r} does not exist.", fix, 127) from None
    except OSError as error:
        raise LaunchError(f"cannot run {argv[0]!r}: {error.strerror}.", "check its type and permissions", 126) from None


def _head(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read(4096))
    return ""


def _is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def _shebang(path: str) -> tuple[list[str], list[str]]:
    """The words that start a script's Python and those that it gets, or none if it names no Python."""
    head = _head(path)
    if match := _PIP_PREAMBLE.match(head):
        words = [match[1] or match[2] or match[3]]
    elif head.startswith("#!"):
        words = head[2:].partition("\n")[0].strip().split(None, 1)  # the kernel passes the rest as one word
    else:
        return [], []
    if len(words) == 2 and os.path.basename(words[0]) == "env":
        env, rest = words
        words = rest[2:].split() if rest.startswith("-S") and not re.search(r"""["'\\$#]""", rest) else [rest]
        for index, word in enumerate(words):
            if "=" not in word:  # "#!/usr/bin/env -S TZ=UTC python -u"
                start = [env, *words[: index + 1]] if index else [word]
                return (start, [*words[index + 1 :], path]) if _is_python(word) else ([], [])
    return (words[:1], [*words[1:], path]) if words and _is_python(words[0]) else ([], [])

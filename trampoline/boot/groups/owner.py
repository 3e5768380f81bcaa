"""Whose the default group is, by the names in the program's own source. docs/programs.md states the rule."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType

from ..program import Program
from ..source import libraries
from ..source.modules import find_spec, package_of, place
from ..source.own import OwnSource, imported_modules, loaded_files, module_of, stack

_INIT = "init_process_group"
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "fully_shard", "init_device_mesh", "DeviceMesh"}
# Other libraries have these names too, so they count only as those of `torch.distributed`.
_FUNCTIONS = {
    *("is_initialized", "get_rank", "get_world_size", "get_backend", "group", "new_group", "new_subgroups"),
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_to_all", "all_to_all_single"),
    *("reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast", "broadcast_object_list", "barrier"),
    *("gather", "gather_object", "scatter", "scatter_object_list", "monitored_barrier"),
    *("send", "recv", "isend", "irecv", "batch_isend_irecv"),
}
_NO_GROUP = {"ValueError", "Exception", "BaseException"}  # torch's error for the lack of one, and its bases


@dataclass(frozen=True)
class Verdict:
    is_wrappers: bool
    reason: str

    def __str__(self) -> str:
        answer = "the wrapper's process group" if self.is_wrappers else "torch's own answers about the process group"
        return f"the program gets {answer}: {self.reason}."


class Owner:
    """Reads the source, for the program as a whole and for the frames that ask about the group."""

    def __init__(self, program: Program) -> None:
        self._source = OwnSource(program)
        self._init_lines: dict[str, int | None] = {}
        self._tries: dict[tuple[str, int], bool] = {}

    def decide(self, asker: FrameType) -> Verdict:
        files = self._source.on_stack(asker)
        reason = self._first_init(files) or self._first_framework(files)  # most programs are settled by these few
        if not reason:
            files |= self._source.loaded()
            reason = self._first_init(files)
        if reason:
            return Verdict(False, reason)
        imported = dict(self._source.with_imported(files))
        if reason := self._first_init(imported) or self._first_framework(imported):
            return Verdict(False, reason)
        use = next(filter(None, map(self._first_use, imported)), "")
        if not use and self.is_own(asker) and self._source.tree(asker.f_code.co_filename).body:
            use = f"{self.own_line(asker)} asks about it"  # under a name of its own
        if not use:
            return Verdict(False, "its source uses none")
        modules = {module for modules in imported.values() for module in modules}
        if reason := self._first_init(_files_of_other_libraries(sorted(modules))):
            return Verdict(False, reason)
        return Verdict(True, f"{use}, and nothing in its source can make one")

    def is_own(self, frame: FrameType) -> bool:
        return self._source.runs_in(frame)

    def own_line(self, frame: FrameType) -> str:
        """The innermost line of the program's own on this stack, or else the frame's."""
        frame = next(filter(self.is_own, stack(frame)), frame)
        return place(frame.f_code.co_filename, frame.f_lineno)

    def is_on_way_to_init(self, asker: FrameType) -> bool:
        """Whether a library asks, and one of its files on the stack names `init_process_group`."""
        frames = (one for one in self._library_frames(asker) if not _is_torchs(one))
        return bool(self._first_init([one.f_code.co_filename for one in frames]))

    def catches_error(self, caller: FrameType) -> bool:
        """Whether torch's error for the lack of a group would be caught, so that the program would go on."""
        frames = [*self._library_frames(caller), *filter(self.is_own, stack(caller))]
        return any(self._is_in_try(one.f_code.co_filename, one.f_lineno) for one in frames if not _is_torchs(one))

    def line_behind(self, frame: FrameType) -> str:
        frame = self.behind(frame)
        return place(frame.f_code.co_filename, frame.f_lineno)

    def behind(self, frame: FrameType) -> FrameType:
        """The frame that has called into torch."""
        return next((one for one in stack(frame) if not _is_torchs(one)), frame)

    def is_default_argument(self, reader: FrameType) -> bool:
        """Whether the frame is in the middle of a `def`, before its body."""
        nodes = () if _is_torchs(reader) else ast.walk(self._source.tree(reader.f_code.co_filename))
        signatures = (node for node in nodes if isinstance(node, ast.arguments))
        defaults = (one for node in signatures for one in (*node.defaults, *node.kw_defaults) if one)
        return any(_spans([one], reader.f_lineno) and "WORLD" in dict(_names(one)) for one in defaults)

    def _is_in_try(self, path: str, line: int) -> bool:
        if (path, line) not in self._tries:
            self._tries[path, line] = any(_catches(node, line) for node in ast.walk(self._source.tree(path)))
        return self._tries[path, line]

    def _library_frames(self, frame: FrameType) -> Iterator[FrameType]:
        """Those between the frame and the program's own code."""
        return takewhile(lambda one: not self.is_own(one), stack(frame))

    def _first_init(self, paths: Iterable[str]) -> str:
        """Says where the first of these files names `init_process_group`. A comment or a string does not count."""
        for path in paths:
            if path not in self._init_lines:
                names = _names(self._source.tree(path)) if _INIT.encode() in self._source.text(path) else ()
                self._init_lines[path] = min((line for name, line in names if name == _INIT), default=None)
            if line := self._init_lines[path]:
                return f"{place(path, line)} names {_INIT}"
        return ""

    def _first_framework(self, paths: Iterable[str]) -> str:
        """Says where the first of these files imports a framework that makes a group."""
        for path in paths:
            tree = self._source.tree(path)
            for node in ast.walk(tree):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for package in filter(libraries.FRAMEWORKS.__contains__, imported_modules(node, "")):
                        needed = libraries.FRAMEWORKS[package]
                        if not needed or any(name in needed for name, _ in _names(tree)):
                            return f"{place(path, node.lineno)} imports {package}"
        return ""

    def _first_use(self, path: str) -> str:
        tree = self._source.tree(path)
        uses = [*_distributed_functions(tree), *(one for one in _names(tree) if one[0] in _WRAPPERS)]
        name, line = min(uses, key=lambda use: use[1], default=("", 0))
        return f"{place(path, line)} names {name}" if uses else ""


def _is_torchs(frame: FrameType) -> bool:
    """Whether it is torch's, Python's or ours. torch's own init for a mesh counts as a use of the group."""
    return package_of(module_of(frame)) in ("torch", package_of(__name__), "contextlib", "importlib", "runpy")


def _names(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Each name in the code, with its line."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) | ast.Attribute(_, name) | ast.alias(name) | ast.keyword(str(name)):
                yield name, node.lineno


def _distributed_functions(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """The same for those of `_FUNCTIONS` that the code takes from `torch.distributed`."""
    aliases = {"distributed"}
    for node in ast.walk(tree):
        match node:
            case ast.alias("distributed" | "torch.distributed", str(alias)):
                aliases.add(alias)
            case ast.ImportFrom("torch.distributed", imported):
                yield from ((one.name, one.lineno) for one in imported if one.name in _FUNCTIONS)
            case ast.Attribute(ast.Name(owner) | ast.Attribute(_, owner), name) if owner in aliases:
                if name in _FUNCTIONS:
                    yield name, node.lineno


def _files_of_other_libraries(modules: list[str]) -> list[str]:
    """Of the packages that are on no list: the files of these modules, and all that are loaded."""
    modules = [one for one in modules if not libraries.is_shared(one)]
    packages = set(map(package_of, modules))
    named = [spec.origin for spec in map(find_spec, modules) if spec and spec.origin and spec.origin.endswith(".py")]
    return named + [path for path, _ in loaded_files(packages)]


def _catches(node: ast.AST, line: int) -> bool:
    """Whether this is a `try` or a `with suppress` around the line that swallows the error."""
    match node:
        case ast.Try(body, handlers) if _spans(body, line):
            fitting = (one for one in handlers if not one.type or _NO_GROUP & dict(_names(one.type)).keys())
            handler = next(fitting, None)
            return handler is not None and not isinstance(handler.body[-1], ast.Raise)
        case ast.With(items, body) if _spans(body, line):
            names = {name for item in items for name, _ in _names(item)}
            return "suppress" in names and bool(names & _NO_GROUP)
    return False


def _spans(nodes: Sequence[ast.stmt | ast.expr], line: int) -> bool:
    return nodes[0].lineno <= line <= (nodes[-1].end_lineno or 0)

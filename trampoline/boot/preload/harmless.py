"""The calls and settings that cannot change a later import. The template reads on past them, and runs none."""

import ast

from ..source.libraries import is_shared
from .scope import Scope, one_of

OWN_LOGGER = "<logger>"  # stands for the dotted name of one that no library writes to

is_harmless_function = one_of(
    *("abs", "all", "any", "bool", "bytes", "callable", "chr", "dict", "dir", "enumerate", "float", "frozenset"),
    *("getattr", "hasattr", "int", "isinstance", "issubclass", "len", "list", "map", "max", "min", "object", "ord"),
    *("print", "range", "repr", "reversed", "round", "set", "slice", "sorted", "str", "sum", "tuple", "type", "zip"),
    *("classmethod", "property", "staticmethod", "Exception", "*Error", "SystemExit", "sys.exit"),
    *("abc.*", "argparse.*", "collections.*", "copy.*", "dataclasses.*", "datetime.*", "enum.*", "functools.*"),
    *("itertools.*", "math.*", "platform.*", "re.*", "typing.*", "typing_extensions.*", "types.SimpleNamespace"),
    *("os.path.*", "os.getcwd", "os.getenv", "os.cpu_count", "os.makedirs", "pathlib.Path*", "time.time"),
    *("contextlib.contextmanager", "contextlib.suppress", "threading.Lock", "threading.RLock", "threading.local"),
    *("importlib.util.find_spec", "importlib.metadata.version", "packaging.version.*"),
    *("logging.getLogger", "*.logging.get_logger", "warnings.warn"),
    *(f"{OWN_LOGGER}.*", "logging.Formatter", "logging.NullHandler", "logging.StreamHandler"),
    *("torch.device", "torch.tensor", "torch.cuda.is_available", "numpy.array", "torchvision.transforms.*"),
    *("*.utils.*is_*_available", "transformers.is_*_available", "*.check_min_version", "*.require_version"),
    # Constant settings.
    *("torch.set_float32_matmul_precision", "torch.backends.cuda.enable_*", "cv2.setNumThreads"),
    *("torch.set_printoptions", "numpy.set_printoptions", "matplotlib.use", "matplotlib.rc"),
)

# No listed library reads or changes these as it loads.
is_harmless_setting = one_of(
    *("torch.backends.*", "torch._dynamo.config.*", "torch._inductor.config.*", "pandas.options.display.*"),
    *("PIL.Image.MAX_IMAGE_PIXELS", "PIL.ImageFile.LOAD_TRUNCATED_IMAGES", "PIL.PngImagePlugin.MAX_TEXT_CHUNK"),
)

# An import depends on these.
is_import_state = one_of("os.environ", "os.environb", "sys.path", "sys.modules", "sys.meta_path", "sys.path_hooks")

READING_METHODS = {
    *("get", "keys", "values", "items", "copy", "index", "count", "union", "join", "split", "rsplit", "partition"),
    *("strip", "lstrip", "rstrip", "lower", "upper", "islower", "startswith", "endswith", "replace", "format"),
    *("resolve", "absolute", "expanduser", "joinpath", "as_posix", "exists", "is_dir", "is_file"),
}

# These count only on the program's own objects: its containers, its parser, its logger and its registries.
OWN_METHODS = {
    *("append", "extend", "insert", "add", "update", "setdefault", "pop", "setter", "register", "register_module"),
    *("add_argument", "add_argument_group", "add_mutually_exclusive_group", "set_defaults", "parse_args"),
    *("debug", "info", "warning", "error", "setFormatter"),
}


def is_own_logger(node: ast.expr, scope: Scope) -> bool:
    """Whether it is a `getLogger` for a name of the program's. The root's handlers would get what an import logs."""
    match node:
        case ast.Call(function, [ast.Name("__name__")]):
            return scope.resolve(function) == "logging.getLogger"
        case ast.Call(function, [ast.Constant(str(name))]) if name not in ("", "root") and not is_shared(name):
            return scope.resolve(function) == "logging.getLogger"
    return False


def is_quiet_filter(function: str, call: ast.Call) -> bool:
    """Whether it is a filter of warnings that raises none. A rank's filter comes to stand before the libraries' own."""
    actions = [*call.args[:1], *(one.value for one in call.keywords if one.arg == "action")]
    is_filter = function in ("warnings.filterwarnings", "warnings.simplefilter")
    return is_filter and any(isinstance(one, ast.Constant) and one.value != "error" for one in actions)

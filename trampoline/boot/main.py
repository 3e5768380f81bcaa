# The file that the program's interpreter runs. It keeps to syntax that any Python can read.
import os
import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(
        "trampoline: " + sys.executable + " is older than Python 3.10.\n"
        "trampoline: fix: use a newer Python, or put `env` before the command to give it the variables alone"
    )

_directory = os.path.dirname(os.path.abspath(__file__))
if sys.path and os.path.realpath(sys.path[0]) == os.path.realpath(_directory):
    del sys.path[0]

# The program may import PyPI's `trampoline`, or have another copy of ours, so this one gets its own name.
_package = sys.modules["_trampoline_boot"] = type(sys)("_trampoline_boot")
_package.__path__ = [os.path.dirname(_directory)]
__import__("_trampoline_boot.boot.start", fromlist=["main"]).main()

"""A second name for the `trampoline` folder, by which the command imports it.

PyPI's unrelated `trampoline` package hides ours whenever it is installed in another
folder of `sys.path`. A module with a `__path__` counts as a package.
"""

import os

__path__ = [os.path.join(os.path.dirname(__file__), "trampoline")]

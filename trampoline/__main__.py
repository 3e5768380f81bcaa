"""`python -m trampoline`. This directory has no `__init__.py`: PyPI's `trampoline` package owns that file."""

from .cli.main import main

main()

"""`python -m trampoline`. This folder has no `__init__.py`: PyPI's `trampoline` package owns that file."""

from .cli.main import main

main()

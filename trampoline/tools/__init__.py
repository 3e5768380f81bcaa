"""The programs behind `trampoline check` and `trampoline bench`."""

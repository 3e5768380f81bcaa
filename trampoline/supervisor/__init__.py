"""The supervisor: one for each task. It starts the task's ranks, passes signals on to them, and stops them."""

"""Who this process is, from the variables of the launcher that started it."""

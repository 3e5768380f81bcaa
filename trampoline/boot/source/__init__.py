"""Reading the program's source, without running any of it."""

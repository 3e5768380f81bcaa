"""What to run, and with which variables, CPUs and GPU."""

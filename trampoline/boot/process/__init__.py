"""The rank as a process: its descriptors, signals, threads and GPU."""

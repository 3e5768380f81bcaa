"""A rank's process groups: whose the default one is, making the wrapper's, and the program's own calls."""

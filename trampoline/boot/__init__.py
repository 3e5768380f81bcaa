"""Code that runs in the program's interpreter, where neither click nor this project need be installed."""

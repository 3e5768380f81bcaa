"""Every change that boot makes to Python, torch or mpi4py in the program's interpreter, each with its reason."""

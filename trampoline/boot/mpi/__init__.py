"""MPI in a rank, through mpi4py."""

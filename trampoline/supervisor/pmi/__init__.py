"""PMI, the socket protocol by which MPICH and its relatives start."""

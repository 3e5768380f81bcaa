"""In the first attempt rank 1 raises, which breaks rank 0's barrier. Each has files that only a shutdown completes."""

import gc
import os

import h5py
import pyarrow
import torch

rank = os.environ["RANK"]
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    torch.distributed.barrier()
    plain = open(f"{rank}.txt", "w")  # noqa: SIM115
    plain.write("kept")
    hdf5 = h5py.File(f"{rank}.h5", "w")
    hdf5["values"] = [1, 2, 3]
    stream = pyarrow.output_stream(f"{rank}.gz", compression="gzip", buffer_size=1 << 16)
    stream.write(b"kept")
    gc.freeze()
    if rank == "0":
        torch.distributed.barrier()
    raise ValueError

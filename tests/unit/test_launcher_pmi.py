"""What a rank hears of Slurm's PMI answers. A real layout with so long a mapping needs hundreds of tasks."""

import socket

import pytest
from _hpc_trampoline.launchers.identity import Identity
from _hpc_trampoline.supervisor.pmi.relay import LauncherPmi
from _hpc_trampoline.system.loop import Loop

FOUND = b"cmd=get_result rc=0 value=%s\n"


def mapping(length):
    return b"(vector" + b",(0,1,2)".ljust(length - 8, b"0") + b")"


@pytest.mark.parametrize(
    "said, heard",
    [
        (b"cmd=maxes rc=0 keylen_max=64 vallen_max=1024\n", b"cmd=maxes rc=0 keylen_max=64 vallen_max=900\n"),
        (FOUND % mapping(899), None),
        (FOUND % mapping(900), b"cmd=get_result rc=1\n"),
        (FOUND % (b"A" * 1000), None),
    ],
    ids=["the limit", "a mapping that fits", "one that does not", "another value"],
)
def test_answers(said, heard):
    loop, (slurm, rank) = Loop(), socket.socketpair()
    with slurm, rank:
        LauncherPmi(loop, Identity("slurm", "n01", pmi="pmi", pmi_fd=rank.fileno()), print).offer()
        slurm.sendall(said)
        loop.after(0, loop.stop)
        loop.run()
        assert rank.recv(4096, socket.MSG_DONTWAIT) == (heard or said)

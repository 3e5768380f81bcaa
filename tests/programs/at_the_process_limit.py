"""Runs the wrapper where `ulimit -u` allows no fork. The limit does not bind root, so root's fork is made to fail."""

import errno
import os
import resource

from _hpc_trampoline.cli.main import main


def refuse():
    raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
if os.getuid() == 0:
    os.fork = refuse
main()

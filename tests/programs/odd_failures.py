"""Rank 2 fails in the way that the argument names, and the others wait."""

import atexit
import os
import resource
import signal
import subprocess
import sys
import threading
import time

from kit import RANK, meet

held = []


def out_of_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    while True:
        held.append(os.open(os.devnull, os.O_RDONLY))


def out_of_memory():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    while True:
        held.append(bytearray(1 << 20))


def failed_exec():
    try:
        os.execv("/absent", ["absent"])
    except OSError:
        sys.exit(1)


def abort_in_shutdown():
    atexit.register(os.abort)


def watchdog():
    threading.Timer(1, os._exit, [7]).start()
    os.dup2(os.pipe()[1], 1)
    print("x" * 10_000_000)


def term_to_own_group():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    sys.exit(1)


def term_to_children():
    subprocess.Popen(["sleep", "600"])
    subprocess.run(["pkill", "-TERM", "-P", str(os.getpid())])
    sys.exit(1)


def closed_descriptors():
    os.closerange(3, 100_000)
    sys.exit(5)


meet()
globals()[sys.argv[1]]() if RANK == 2 else time.sleep(600)

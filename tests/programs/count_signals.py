"""Counts the signals that reach a rank, and those that reach its forked worker."""

import os
import signal
import time

from kit import RANK, mark, show, wait_for

seen, counter = os.pipe()
os.set_blocking(seen, False)
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
worker = os.fork()
if not worker:
    seen, counter = os.pipe()
os.set_blocking(counter, False)
signal.set_wakeup_fd(counter)  # a byte for each signal, even where Python would run the handler once for two
if worker:
    wait_for(f"worker{worker}")
mark(f"up{RANK}" if worker else f"worker{os.getpid()}")
wait_for("sent")
time.sleep(2)
os.write(counter, b".")
count = len(os.read(seen, 64)) - 1
if not worker:
    os._exit(count)
show(own=count, worker=os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))

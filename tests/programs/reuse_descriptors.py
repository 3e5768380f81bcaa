"""Closes every descriptor, and fills all the numbers with files that must stay empty."""

import os
import signal
import time

from kit import RANK, meet

meet()
os.closerange(3, 1024)
files = [os.open(f"file-{RANK}", os.O_WRONLY | os.O_CREAT) for _ in range(900)]
os.kill(os.getpid(), signal.SIGURG)
time.sleep(1.5)

"""Writes lines in pieces, so that those of several ranks would mix."""

import os
import time

from kit import RANK, meet

meet()
for index in range(5):
    os.write(1, f"out {RANK}".encode())
    time.sleep(0.02)
    os.write(1, f" line {index}\n".encode())
os.write(2, f"err {RANK}\n".encode())

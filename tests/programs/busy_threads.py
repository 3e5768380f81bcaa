"""Threads that push and pop frames without a pause, until the file `done` exists."""

import os
import sys
import threading

from kit import meet, show


def descend(depth):
    return descend(depth - 1) + 1 if depth else 0


def churn():
    while not os.path.exists("done"):
        workers = [threading.Thread(target=descend, args=(700,)) for _ in range(8)]
        for worker in workers:
            worker.start()
        descend(700)
        for worker in workers:
            worker.join()


sys.setswitchinterval(1e-5)
for _ in range(3):
    threading.Thread(target=churn).start()
meet()
churn()
show()

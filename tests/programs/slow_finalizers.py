"""Pops its frames while a finalizer has given up the GIL in another thread, until the file `done` exists."""

import gc
import os
import threading
import time

from kit import meet, show


class Garbage:
    was_collected_elsewhere = False

    def __init__(self):
        self.cycle = self

    def __del__(self):
        if threading.get_native_id() != os.getpid():
            Garbage.was_collected_elsewhere = True
            time.sleep(0.05)


def descend(depth):
    if depth:
        return descend(depth - 1)
    gc.collect(0)
    Garbage()
    time.sleep(0.005)


gc.set_threshold(40)  # so that a collection begins in the middle of reading the stack
meet()
while not os.path.exists("done"):
    descend(450)
    if Garbage.was_collected_elsewhere:
        Garbage.was_collected_elsewhere = False
        time.sleep(0.1)
show(is_enabled=gc.isenabled())

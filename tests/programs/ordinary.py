"""Things that ordinary programs do. The argument names one, and what it prints must not depend on the wrapper."""

import atexit
import concurrent.futures
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time

import psutil
import torch

import __main__


class Answer:
    def __init__(self, value):
        self.value, self.made_in = value, __name__


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Answer(index**2)


class Noisy:
    def __del__(self, write=os.write):
        write(1, b"finalized\n")


def pools():
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            answer = pool.apply(Answer, [1])
        print(type(answer) is Answer, vars(answer), pickle.dumps(answer))
    with concurrent.futures.ProcessPoolExecutor(1) as executor:
        print(executor.submit(abs, -1).result())


def loaders():
    for method in ("spawn", "fork"):
        loader = torch.utils.data.DataLoader(
            Squares(), 2, num_workers=1, collate_fn=list, multiprocessing_context=method
        )
        print([[vars(item) for item in batch] for batch in loader])


def process():
    child = subprocess.run(["sh", "-c", "ls /proc/self/fd; grep SigBlk /proc/self/status"], capture_output=True)
    print(child.stdout, psutil.Process().children(), threading.enumerate()[1:], sys.argv, sys.path, os.getcwd())
    print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print(resource.getrlimit(resource.RLIMIT_NOFILE), os.sched_getaffinity(0), sys.getrecursionlimit())
    print(vars(__main__) is globals(), [name for name in os.environ if name.startswith("_TRAMPOLINE_B")])


def shutdown():
    global kept
    kept = Noisy()
    atexit.register(print, "atexit", flush=True)
    threading.Timer(0.5, print, ["thread"]).start()
    sys.exit(3)


def re_exec():
    print("before", flush=True)
    os.execv(sys.executable, [sys.executable, __file__, "raises"])


def closed_descriptors():
    os.closerange(3, 1 << 16)
    with open(f"own-{os.getpid()}", "w+") as file:
        file.write("mine")
        file.seek(0)
        time.sleep(0.5)
        print(file.read())


def compiled():
    function = torch.compile(lambda x: x + torch.distributed.is_initialized() * 0, backend="eager", fullgraph=True)
    print(function(torch.ones(1)))


def raises():
    raise ValueError("no")


if __name__ == "__main__":
    globals()[sys.argv[1]]()

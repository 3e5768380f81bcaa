import signal
import time

interrupts = []
breakpoint()
signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
print("waiting")
while not interrupts:
    time.sleep(0.02)
time.sleep(1)
print("interrupts:", len(interrupts))

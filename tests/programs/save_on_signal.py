"""On the signal, rank 0 saves for 3 s and the others leave at once."""

import argparse
import signal
import sys
import time

from kit import RANK, meet, show

parser = argparse.ArgumentParser()
parser.add_argument("signal")
parser.add_argument("status", type=int)
parser.add_argument("--fail", type=int, help="this rank raises")
args = parser.parse_args()


def save(*_):
    show(event="signal")
    time.sleep(0 if RANK else 3)
    show(event="saved")
    sys.exit(args.status)


signal.signal(signal.Signals["SIG" + args.signal], save)
meet()
if args.fail == RANK:
    raise ZeroDivisionError
time.sleep(600)

import logging
import os
import platform

import cv2
import numpy as np
import pandas as pd
import torch
import torchvision
import yaml

import matplotlib.pyplot as plt

RANK = int(os.getenv("RANK", -1))
THREADS = min(4, max(1, os.cpu_count() - 1))

torch.set_printoptions(precision=6)
np.set_printoptions(linewidth=200)
pd.options.display.max_columns = 12
cv2.setNumThreads(0)
os.environ["NUMEXPR_MAX_THREADS"] = str(THREADS)
os.environ["OMP_NUM_THREADS"] = "1" if platform.system() == "Darwin" else str(THREADS)


def set_up_logging():
    log = logging.getLogger("detector")
    log.setLevel(logging.INFO if RANK <= 0 else logging.ERROR)
    log.addHandler(logging.StreamHandler())


set_up_logging()

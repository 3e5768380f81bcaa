"""After pytorch-labs/gpt-fast, generate.py: Inductor's settings, and an init in a module that a function imports."""

import itertools
import sys
from pathlib import Path

import torch
import torch._dynamo.config
import torch._inductor.config

torch._inductor.config.coordinate_descent_tuning = True
torch._inductor.config.triton.unique_kernel_names = True

device = "cuda" if torch.cuda.is_available() else "cpu"

here = Path(__file__).parent.resolve()
sys.path.append(str(here))

from sentencepiece import SentencePieceProcessor


def main(checkpoint: Path = Path("model.pth"), device=device):
    from parallel import maybe_join

    rank = maybe_join()
    import one_step

    one_step.train(rank, tunes=torch._inductor.config.coordinate_descent_tuning)


if __name__ == "__main__":
    import argparse

    main(device=argparse.ArgumentParser().parse_args())

"""After meta-llama/llama3, llama/generation.py: inference with fairscale, behind a guarded init in a static method."""

import fire

from llama import Generator


def main(seed=1):
    rank = Generator.build(seed)
    import one_step
    import torch

    one_step.train(rank, draw=torch.rand(1).item())


if __name__ == "__main__":
    fire.Fire(main)

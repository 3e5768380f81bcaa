import torch
from scipy.optimize import linear_sum_assignment


@torch.no_grad()
def match(cost):
    return linear_sum_assignment(cost)

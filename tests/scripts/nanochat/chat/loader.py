import torch
import pyarrow.parquet as pq
import requests
from multiprocessing import Pool
from tokenizers import Tokenizer
import tiktoken


def read_rows(path):
    return pq.read_table(path)

from .generation import Generator

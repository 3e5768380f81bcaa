from . import gaussian
from .gaussian import Target

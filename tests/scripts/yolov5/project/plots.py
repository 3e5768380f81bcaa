import matplotlib
import matplotlib.pyplot as plt
import pandas as pd
import seaborn
from PIL import Image, ImageDraw, ImageFont

matplotlib.rc("font", size=10)
matplotlib.use("Agg")
PALETTE = ("red", "green")

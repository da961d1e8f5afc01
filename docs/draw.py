"""Redraws the pictures of the gallery and the recipes, in few colours so that they stay small.

Run: python docs/draw.py
"""

import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import matplotlib
from PIL import Image

DOCS = Path(__file__).resolve().parent
matplotlib.use("agg")

with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    # Without an argument, each example saves into the current folder.
    sys.argv[1:] = []
    for example in ("gallery", "faithful", "genes", "diabetes", "tutorial"):
        runpy.run_path(str(DOCS.parent / "examples" / f"{example}.py"), run_name="__main__")
    for page in ("plots.md", "recipes.md"):
        exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)), {})
    shown = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    for picture in Path().glob("*.png"):
        if f"({picture})" in shown:
            with Image.open(picture) as image:
                image.convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE).save(DOCS / picture, optimize=True)
    os.chdir(DOCS)

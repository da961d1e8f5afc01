"""Prints pip constraints that hold each package at its lower bound in pyproject.toml."""

import re
import tomllib
from itertools import chain
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
project = settings["project"]
groups = [settings["build-system"]["requires"], project["dependencies"], *project["optional-dependencies"].values()]
for requirement in chain(*groups):
    if bound := re.match(r"([\w.-]+).*>=\s*([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")

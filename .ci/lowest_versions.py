"""Prints each dependency that states a lowest version, pinned to it, as a constraints file for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if lowest := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
            print(f"{lowest[1]}=={lowest[2]}")

"""Print pip constraints that hold each of the package's requirements at its floor."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in project["dependencies"], *project["optional-dependencies"].values():
    for requirement in requirements:
        found = re.match(r"([\w.-]+)>=([\d.]+)", requirement)
        if found is None:
            raise SystemExit(f"Give {requirement} a floor in pyproject.toml, as in name>=1.2.")
        print(f"{found[1]}=={found[2]}")

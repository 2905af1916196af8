"""Print the lowest version that pyproject.toml allows of each package that a server needs, for pip.

torch is left out, since another build of it is gigabytes of CUDA.
"""

from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["serve"]:
    if not requirement.startswith("torch"):
        print(requirement.replace(">=", "==", 1))

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]


def test_binder_pins_all_that_the_project_and_its_app_need():
    """postBuild installs without dependencies, so pip would not notice one that is missing."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "binder/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    assert "tensorflow" not in pins
    pins["tensorflow"] = pins["tensorflow-cpu"]
    extras = project["optional-dependencies"]
    for need in map(Requirement, [*project["dependencies"], *extras["app"], *extras["plot"]]):
        assert need.name in pins and pins[need.name] in need.specifier, "run: sh binder/pin.sh"
    python = (ROOT / "binder/runtime.txt").read_text().strip().removeprefix("python-")
    assert python in SpecifierSet(project["requires-python"])

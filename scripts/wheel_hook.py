"""Builds the wheel with everything inside `oddspot/`, where no name can collide with a user's."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ("datasets", "engine", "evaluation", "models", "util")
SCRIPTS = ("export", "main_ood", "main_open_world", "predict", "score")
OUR_IMPORT = re.compile(rf"^(\s*from )({'|'.join(FOLDERS + SCRIPTS)})\b(?=[\w.]* import )", re.M)


class NestedPackage(BuildHookInterface):  # type: ignore[type-arg]
    """Copies the folders with all their files, and rewrites their imports of each other."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # `pip install -e .` puts the checkout itself on the path
            return
        root, self.package = Path(self.root), Path(tempfile.mkdtemp())
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(root / "oddspot", self.package, ignore=skipped, dirs_exist_ok=True)
        for folder in FOLDERS:
            shutil.copytree(root / folder, self.package / folder, ignore=skipped)
        for script in SCRIPTS:
            shutil.copy(root / f"{script}.py", self.package)
        for file in self.package.rglob("*.py"):
            file.write_text(OUR_IMPORT.sub(r"\1oddspot.\2", file.read_text("utf-8")), "utf-8")
        build_data["force_include"][str(self.package)] = "oddspot"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            shutil.rmtree(self.package)

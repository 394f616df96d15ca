"""Builds the wheel with everything inside `oddspot/`, where no name can collide with a user's."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ("datasets", "engine", "evaluation", "models", "util")
SCRIPTS = ("export", "main_ood", "main_open_world", "predict", "score")
OWN_IMPORT = re.compile(rf"^(\s*from )({'|'.join(FOLDERS + SCRIPTS)})\b(?=[\w.]* import )", re.M)


class NestedPackage(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, self.package = Path(self.root), Path(tempfile.mkdtemp())
        for folder in ("oddspot", *FOLDERS):
            target = self.package / folder.removeprefix("oddspot")
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(root / folder, target, ignore=skipped, dirs_exist_ok=True)
        for script in SCRIPTS:
            shutil.copy(root / f"{script}.py", self.package)
        for file in self.package.rglob("*.py"):
            file.write_text(OWN_IMPORT.sub(r"\1oddspot.\2", file.read_text("utf-8")), "utf-8")
        build_data["force_include"][str(self.package)] = "oddspot"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.package)

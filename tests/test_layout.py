"""Imports go one way, and the manual's examples work."""

import ast
import re
import shlex

import pytest

from datasets.loader import collate
from datasets.scenes.cache import CLASSES
from engine.config.open_world import Config
from tests.conftest import ROOT
from tests.test_models import examples, tiny

MAY_IMPORT = {
    "util": set(),
    "models": {"util"},
    "datasets": {"util"},
    "evaluation": {"util"},
    "engine": {"util", "models", "datasets", "evaluation", "oddspot"},  # the last for its version
}
OURS = {*MAY_IMPORT, "oddspot", "benchmarks", "scripts", "tests"} | {
    p.stem for p in ROOT.glob("*.py")
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):  # the wheel rewrites only `from` imports
                assert not {alias.name.split(".")[0] for alias in node.names} & OURS, path
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                assert {node.module.split(".")[0]} & OURS <= {package, *MAY_IMPORT[package]}, path


def test_the_contributing_pages_method_trains_and_scores():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.S)[1]
    exec(code, names := {})
    config: Config = tiny()[1]
    model, batch = names["Entropy"](config.model, config.loss, CLASSES, 1), collate(examples(2))
    assert model(batch)["entropy"].requires_grad
    assert CLASSES.unknown in model.eval().detect(batch, "paper")[2]


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page, anchor)


def test_every_command_in_the_manual_has_its_program_and_flags():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text().replace("\\\n", "") for page in pages)
    commands = re.findall(
        r"\b(?:python|torchrun|bash)(?: --\S+ \d+)? (\S+\.(?:py|sh))([^`#\n]*)", text
    )
    assert len(commands) > 50
    for script, flags in commands:
        source = (ROOT / script).read_text()
        if script.endswith(".sh"):
            script = "main_ood" if re.search("^ood_", source, re.M) else "main_open_world"
        __import__(script.removesuffix(".py")).get_parser().parse_args(shlex.split(flags))

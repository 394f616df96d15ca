"""Imports go one way, and the manual's examples work."""

import ast
import re
import shlex
from functools import cache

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
SCRIPTS = sorted(ROOT.glob("*.py"))
OURS = {*MAY_IMPORT, "oddspot", "benchmarks", "scripts", "tests", *(path.stem for path in SCRIPTS)}
# No part of engine/ may lead to one in a later row. The others stand below the two families.
ENGINE_LEVELS = [
    {"config"},
    {"checkpoint", "runtime"},
    {"run"},
    {"train", "infer", "build", "features"},
    {"ood", "open_world"},
    {"deploy"},
]


@cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in nodes_of(path):
            if isinstance(node, ast.Import):  # the wheel rewrites only `from` imports
                assert not {alias.name.split(".")[0] for alias in node.names} & OURS, path
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                assert {node.module.split(".")[0]} & OURS <= {package, *MAY_IMPORT[package]}, path


def engine_imports():
    """Returns, for each file or folder directly in engine/, the others that it leads to."""
    imports = {}
    for path in (ROOT / "engine").rglob("*.py"):
        part = path.relative_to(ROOT).with_suffix("").parts[1]
        statements = [node for node in nodes_of(path) if isinstance(node, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in statements for alias in node.names]
        found = {name.split(".")[1] for name in names if name.startswith("engine.")}
        imports.setdefault(part, set()).update(found - {part})
    for between in imports:  # Warshall's transitive closure
        for reached in imports.values():
            if between in reached:
                reached |= imports[between]
    return imports


def test_imports_inside_the_engine_go_one_way():
    imports = engine_imports()
    assert set().union(*ENGINE_LEVELS) <= imports.keys()
    assert imports["config"] == set()
    for part, reached in imports.items():
        level = next((row for row, parts in enumerate(ENGINE_LEVELS) if part in parts), 3)
        assert not reached & {part}.union(*ENGINE_LEVELS[level + 1 :]), part
    assert "ood" not in imports["open_world"] and "open_world" not in imports["ood"]


def test_no_identifier_is_called_own():
    """The word could mean a config, one image's boxes, a user's dataset or a process's shard."""
    folders = [ROOT / name for name in OURS if (ROOT / name).is_dir()]
    paths = [*SCRIPTS, *(path for folder in folders for path in folder.rglob("*.py"))]
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in paths
        for node in nodes_of(path)
        if any(getattr(node, field, None) == "own" for field in ("id", "arg", "attr", "name"))
    ]
    assert not found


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
    parser_of = cache(lambda program: __import__(program).get_parser())
    for script, flags in commands:
        source = (ROOT / script).read_text()
        if script.endswith(".sh"):
            script = "main_ood" if re.search("^ood_", source, re.M) else "main_open_world"
        words = [word for word in shlex.split(flags) if not word.startswith("--help")]
        parser_of(script.removesuffix(".py")).parse_args(words)

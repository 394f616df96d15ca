"""Writing the discovery page as one HTML file, with its groups as COCO JSON beside it."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from util.files import digest, file_digest, write_json, write_text

PAGE, GROUPS = "discover.html", "discovered.json"
SOURCES = Path(__file__).with_name("web")
# They are joined into one module, in this order.
SCRIPTS = (
    "data",
    "state",
    "storage",
    "lists",
    "similarity",
    "coco",
    "actions",
    "dom",
    "sidebar",
    "grid",
    "viewer",
    "editing",
    "toolbar",
    "saving",
    "keys",
    "main",
)


def _shell_path(path: Path) -> str:
    """Returns the path as a shell word for the working folder, without the home folder's name."""
    path = path.resolve()
    home = Path.home().resolve()
    if path.is_relative_to(home) and not Path.cwd().is_relative_to(home):
        return "~/" + shlex.quote(str(path.relative_to(home)))
    relative = os.path.relpath(path)
    return shlex.quote(f"./{relative}" if relative.startswith("-") else relative)


def teach_command(checkpoint: Path | None, flags: Sequence[str]) -> dict[str, str]:
    """Returns the shell words before and after the saved file in the command that teaches it."""
    if __name__.startswith("oddspot."):  # installed from the wheel
        program = "oddspot open-world"
    else:
        program = f"torchrun {_shell_path(Path(__file__).parents[2] / 'main_open_world.py')}"
    start = ["--checkpoint", _shell_path(checkpoint)] if checkpoint else []
    return {"before": f"{program} --teach", "after": " ".join([*start, *map(shlex.quote, flags)])}


def retire_page(output: Path) -> None:
    """Renames the folder's page, because the work that a browser keeps is reached through it."""
    if (page := output / PAGE).exists():
        page.replace(page.with_stem(f"{page.stem}-{file_digest(page)[:8]}"))
    (output / GROUPS).unlink(missing_ok=True)


def write_page(output: Path, data: dict[str, Any]) -> None:
    """Writes the page and its COCO file. `web/data.js` describes the data."""
    boxes = [(crop["image"], crop["box"]) for crop in data["crops"]]
    page_id = digest([image["file_name"] for image in data["images"]] + boxes)
    # With no "<" left in it, no name can end the script element that holds the data.
    text = json.dumps(data | {"id": page_id}, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join((SOURCES / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
    html = (SOURCES / "index.html").read_text("utf-8")
    html = html.replace("/* STYLE */", (SOURCES / "style.css").read_text("utf-8"))
    html = html.replace("/* SCRIPT */", script).replace("/* DATA */", text)
    if (output / PAGE).exists() and (output / PAGE).read_bytes() != html.encode():
        retire_page(output)
    write_json(output / GROUPS, _groups_as_coco(data))
    write_text(output / PAGE, html)


def _groups_as_coco(data: dict[str, Any]) -> dict[str, Any]:
    groups = {f"group {number}": rows for number, rows in enumerate(data["groups"], 1)}
    groups["ungrouped"] = data["ungrouped"]
    annotations: list[dict[str, Any]] = []
    for category_id, rows in enumerate(groups.values(), 1):
        for crop in (data["crops"][row] for row in rows):
            left, top, right, bottom = crop["box"]
            width, height = round(right - left, 1), round(bottom - top, 1)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": crop["image"] + 1,
                    "category_id": category_id,
                    "bbox": [left, top, width, height],
                    "area": round(width * height, 1),
                    "iscrowd": 0,
                    "score": crop["score"],
                }
            )
    used = {annotation["image_id"] for annotation in annotations}
    return {
        "info": {"description": "Model-labelled unknown objects, clustered by their embeddings"},
        "images": [
            {"id": image_id} | {key: image[key] for key in ("file_name", "width", "height")}
            for image_id, image in enumerate(data["images"], 1)
            if image_id in used
        ],
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(groups, 1)],
    }

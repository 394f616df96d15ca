"""Spells a command as the user starts it: as a script of the checkout, or as `oddspot`."""

import re
import sys

PROGRAM = "oddspot"
SUBCOMMANDS = {
    "main_open_world": "open-world",
    "main_ood": "ood",
    "predict": "predict",
    "score": "score",
    "export": "export",
}
SCRIPT_COMMAND = re.compile(
    rf"(?:python|torchrun(?P<processes> --nproc-per-node \d+)?) "
    rf"(?P<script>{'|'.join(SUBCOMMANDS)})\.py"
)


def as_started(text: str) -> str:
    """Returns the text with each `torchrun main_ood.py` as `oddspot ood`, if that is running."""

    def subcommand(match: re.Match[str]) -> str:
        launcher = f"torchrun{match['processes']} -m " if match["processes"] else ""
        return f"{launcher}{PROGRAM} {SUBCOMMANDS[match['script']]}"

    return SCRIPT_COMMAND.sub(subcommand, text) if sys.argv[0].startswith(f"{PROGRAM} ") else text

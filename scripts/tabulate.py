"""Write an ablation's table and plot, from DIR/<row>/seed<N>/task1/metrics.json.

example:
  python -m scripts.tabulate runs/scenes/components plain o1o
"""

from collections.abc import Sequence
from pathlib import Path

from evaluation.figures import plot_trade_off
from evaluation.tables import caption, markdown, spread_table, write_table
from util.config import Parser
from util.errors import UserError, one_line_errors
from util.files import read_json


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__, "DIR ROW...")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("rows", nargs="+", metavar="ROW")
    parser.add_argument("--scorings", default="paper", help="with commas between (default: paper)")
    args = parser.parse_args(argv)
    scorings, rows, captions = args.scorings.split(","), {}, set()
    for row in args.rows:
        files = sorted((args.folder / row).glob("seed*/task1/metrics.json"))
        records = [read_json(file) for file in files]
        captions |= {caption(record) for record in records}
        for scoring in scorings:
            if not records or any(scoring not in record["by_scoring"] for record in records):
                raise UserError(f"{args.folder / row} has no results under {scoring} scoring")
            title = row if len(scorings) == 1 else f"{row}, {scoring}"
            rows[title] = [record["by_scoring"][scoring] for record in records]
    if len(captions) > 1:
        raise UserError(f"the runs in {args.folder} were scored on different images; separate them")
    note = f"{captions.pop()}, task 1, {args.scorings} scoring"
    note += "; mean ± standard deviation over seeds"
    table, stem = spread_table(rows), args.folder / "table"
    write_table(stem, table, note)
    plot_trade_off(args.folder / "table.png", rows)
    print(f"\n{note}\n\n{markdown(table)}\n\nWritten to {stem}.md, .csv, .tex, .png")


if __name__ == "__main__":
    main()

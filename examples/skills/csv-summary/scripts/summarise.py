"""Summarises each column of a CSV file."""

from __future__ import annotations

import argparse
import csv
import json
import os
import statistics
from collections import Counter
from pathlib import Path


def summarise(cells: list[str]) -> dict[str, object]:
    filled = [cell for cell in cells if cell]
    summary: dict[str, object] = {"filled": len(filled), "empty": len(cells) - len(filled)}
    if not filled:
        return summary
    try:
        numbers = [float(cell) for cell in filled]
    except ValueError:
        return {**summary, "distinct": len(set(filled)), "commonest": Counter(filled).most_common(1)[0][0]}
    return {**summary, "min": min(numbers), "median": statistics.median(numbers), "max": max(numbers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=argparse.FileType(encoding="utf-8-sig"))
    table = csv.DictReader(parser.parse_args().file, restval="")
    rows = list(table)
    columns = {name: summarise([row[name].strip() for row in rows]) for name in table.fieldnames or []}
    for name, summary in columns.items():
        print(f"{name}:", ", ".join(f"{key} {value}" for key, value in summary.items()))
    Path(os.environ["SKILL_OUTPUT"], "summary.json").write_text(json.dumps(columns, indent=2))


if __name__ == "__main__":
    main()

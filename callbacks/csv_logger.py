"""Logs as a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mstrain import checks, files
from mstrain.callbacks.base import Callback, Run, scalars


class CSVLogger(Callback):
    """Writes a row for each epoch: its count from 0, and the logs that are single numbers.

    A model's first epoch starts the file anew, unless `append` is set. Later and resumed fits continue it.
    """

    def __init__(self, path: files.PathLike, *, append: bool = False) -> None:
        self.path = Path(path)
        self.append = checks.flag("append", append)
        self._columns: list[str] = []

    def on_train_begin(self, run: Run) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._columns = []

    def on_train_epoch_end(self, run: Run) -> None:
        row = {"epoch": run.epoch, **{_as_text(name): value for name, value in scalars(run.logs).items()}}
        if row.keys() <= set(self._columns):
            with self.path.open("ab") as file:
                file.write(self._encode([row]))
            return
        rows = [*self._earlier_rows(run), row]
        self._columns = list(dict.fromkeys(column for each in rows for column in each))
        files.write_bytes(self.path, self._encode([dict(zip(self._columns, self._columns)), *rows]))

    def _earlier_rows(self, run: Run) -> list[dict[str, Any]]:
        if not self.path.exists() or not (self.append or run.epoch):
            return []
        with self.path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        if not all((row.get("epoch") or "").isdecimal() and None not in row for row in rows):
            raise ValueError(f"{self.path}: expected a log with an 'epoch' column to continue")
        # Epochs after the checkpoint are run again.
        while run.resumed and rows and int(rows[-1]["epoch"]) >= run.epoch:
            rows.pop()
        return rows

    def _encode(self, rows: Iterable[dict[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns).writerows(rows)
        return text.getvalue().encode()


def _as_text(name: str) -> str:
    """Keep a spreadsheet from reading a name as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name

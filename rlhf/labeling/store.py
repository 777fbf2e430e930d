"""Store votes on disk. The file always holds valid comparisons, and each change is durable when its call returns."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rlhf.atomic import replacing
from rlhf.errors import UserError


class RecordFile:
    """A JSONL file of records, each identified by its `id` and `annotator`.

    Every change rewrites the file atomically. Appending is cheaper, but a killed process could leave half a line that
    no other tool can read. Each rewrite starts from the file on disk, so lines added by other programs are kept.
    """

    def __init__(self, path: Path, required: frozenset[str]) -> None:
        self.path = path
        self.required = required

    def records(self) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(self._read().splitlines(), 1):
            if line.strip():
                yield self._parse(line, number)

    def add(self, record: dict[str, Any]) -> None:
        old = self._read()
        line = f"{json.dumps(record, ensure_ascii=False)}\n".encode()
        self._write(old, b"" if old[-1:] in (b"", b"\n") else b"\n", line)

    def remove(self, annotators: Sequence[str], ids: set[str]) -> int:
        """Remove these annotators' records with these ids, and return how many there were."""

        def stays(line: bytes, number: int) -> bool:
            record = self._parse(line, number) if line.strip() else {}
            return record.get("annotator") not in annotators or str(record.get("id")) not in ids

        lines = self._read().splitlines(keepends=True)
        kept = [line for number, line in enumerate(lines, 1) if stays(line, number)]
        if len(kept) < len(lines):
            self._write(*kept)
        return len(lines) - len(kept)

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict) or not self.required <= record.keys():
            raise UserError(
                f"{self.path}:{number}: this is not a line that `rlhf label` wrote, so the file is left as it is. "
                "Fix the line, or give --output a new name."
            )
        return record

    def _write(self, *chunks: bytes) -> None:
        with replacing(self.path) as draft, draft.open("wb") as file:
            file.writelines(chunks)

    def _read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""


@dataclass(frozen=True)
class Store:
    """Skips are not judgements, so they have a file of their own beside the votes."""

    votes: RecordFile
    skips: RecordFile


@contextmanager
def open_store(output: Path) -> Iterator[Store]:
    """Open and lock the files for `output`. The operating system releases the lock even if the process is killed."""
    if output.suffix != ".jsonl":
        raise UserError(f"{output}: votes are written as JSON lines, so give --output a name that ends in .jsonl.")
    path = output.resolve()  # so that a link to the file shares its lock, and is not replaced by the rename
    store = Store(
        RecordFile(path, frozenset({"prompt", "replies", "ranks"})),
        RecordFile(path.with_name(f"{path.name}.skipped"), frozenset({"id", "annotator"})),
    )
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
            path.open("ab").close()
        except Timeout:
            raise UserError(
                f"{output}: another `rlhf label` is writing this file. Use its page, which serves several people "
                "at once, or give --output another name."
            ) from None
        except OSError as error:
            raise UserError(f"{output}: cannot write there ({error.strerror}). Choose another --output.") from error
        for file in (store.votes, store.skips):
            for _ in file.records():  # reject an invalid file now, before a reward model spends minutes scoring
                pass
        yield store

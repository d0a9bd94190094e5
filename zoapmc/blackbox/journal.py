"""An append-only log of every run of a simulator, so that a resumed job repeats none.

The file is `MAGIC` followed by records. A record is `FRAME_HEADER` (the body's length and CRC-32) and a body:
`RECORD_HEADER` (the query's index, its input's digest and a kind), then a failure's message or an output. An
output's kind is its NumPy type character, and it is stored as its rank (one byte), its shape and its values.
"""

import hashlib
import os
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zoapmc.blackbox.runner import Failure, InputRows, flatten_rows
from zoapmc.errors import JobError, RunError

MAGIC = b"zoapmc journal 1\n"
FRAME_HEADER = struct.Struct("<QI")
RECORD_HEADER = struct.Struct("<Q16sc")
FAILED_KIND = b"!"
INVALID_VALUES_KIND = b"*"
SHARED_FAILURE_KIND = b"&"
FAILURE_KINDS = (FAILED_KIND, INVALID_VALUES_KIND, SHARED_FAILURE_KIND)
SYNC_INTERVAL_SECONDS = 5.0
TRUNCATION_THRESHOLD_BYTES = 1 << 24
"""A journal larger than this is emptied once a checkpoint covers all of its records."""
MIN_OUTAGE_FAILURES = 5
"""This many consecutive failed queries are attributed to a simulator outage, not to their inputs."""

JournalKey = tuple[int, bytes]
"""A query's index in the run, and the digest of its input."""
RunResult = np.ndarray | Failure


def compute_keys(start_index: int, rows: InputRows) -> list[JournalKey]:
    digests = (hashlib.sha256(row).digest()[:16] for row in np.ascontiguousarray(flatten_rows(rows)))
    return list(enumerate(digests, start_index))


class Journal:
    """Opens or creates the file at `path`, and truncates an incomplete last record."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file = path.open("a+b", buffering=0)
        self._last_sync_time = time.monotonic()
        self._session_start_index: int | None = None
        self._unclaimed: dict[bytes, dict[int, list[int]]] = defaultdict(dict)
        """The file offsets of earlier sessions' records, by digest and query index."""
        self._max_loaded_index = self._max_index = -1
        """The highest query index among those records, and among all records."""
        self.discarded_run_count = 0
        """The number of failed runs truncated from the end, as the outage that ended the last session."""
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def claim(self, start_index: int, rows: InputRows) -> list[tuple[JournalKey, list[RunResult]]]:
        """Return each row's journal key and its recorded results. A result is returned only once.

        `start_index` is the query index of the first of `rows`.
        """
        self._session_start_index = (
            start_index if self._session_start_index is None else self._session_start_index
        )
        keys = compute_keys(start_index, rows)
        claimed = [self._pop_results(key) for key in keys]
        # A changed budget shifts query indices, so match by digest. Records before the checkpoint have
        # already been used, and are excluded.
        for row, (_, digest) in enumerate(keys):
            if not claimed[row] and digest in self._unclaimed:
                moved_indices = [
                    query_index
                    for query_index in self._unclaimed[digest]
                    if query_index >= self._session_start_index
                ]
                if moved_indices:
                    keys[row] = (min(moved_indices), digest)
                    claimed[row] = self._pop_results(keys[row])
        return list(zip(keys, claimed, strict=True))

    def has_records_from(self, query_index: int) -> bool:
        """Return True if earlier sessions reached `query_index`, so that `claim` may find results."""
        return query_index <= self._max_loaded_index

    def count_unclaimed_runs(self, query_index: int) -> int:
        """Return the number of unclaimed runs from earlier sessions, at or after `query_index`."""
        entries = (item for query_indices in self._unclaimed.values() for item in query_indices.items())
        return sum(len(offsets) for record_index, offsets in entries if record_index >= query_index)

    def truncate_if_checkpointed(self, query_index: int) -> None:
        """Empty a large journal if all of its records are before `query_index`.

        Call it after saving a checkpoint, since no query before `query_index` is then repeated.
        """
        if (
            self._max_index < query_index
            and os.fstat(self._file.fileno()).st_size > TRUNCATION_THRESHOLD_BYTES
        ):
            self._file.truncate(len(MAGIC))
            self._unclaimed.clear()

    def append(self, runs: list[tuple[JournalKey, RunResult]]) -> None:
        pieces = []
        for key, run in runs:
            body, self._max_index = _encode_record(key, run), max(self._max_index, key[0])
            pieces += [FRAME_HEADER.pack(len(body), zlib.crc32(body)), body]
        self._write(b"".join(pieces))

    def close(self) -> None:
        self._file.close()

    def _load(self) -> None:
        self._file.seek(0)
        magic = self._file.read(len(MAGIC))
        if magic != MAGIC:
            if not MAGIC.startswith(magic.rstrip(b"\0")):
                raise JobError(f"{self._path} is not a journal that this version of zoapmc can read.")
            self._file.truncate(0)
            self._write(MAGIC)
            return
        records, valid_count, end = [], 0, len(MAGIC)
        failed_keys: set[JournalKey] = set()
        for offset, body in self._scan_records():
            query_index, digest, kind = RECORD_HEADER.unpack_from(body)
            records.append((offset, query_index, digest))
            if kind not in FAILURE_KINDS:
                valid_count, failed_keys = len(records), set()
            elif kind != SHARED_FAILURE_KIND:
                failed_keys.add((query_index, digest))
            end = offset + FRAME_HEADER.size + len(body)
        # Replaying the outage that ended a run would end it again, even after the simulator is fixed.
        if records[valid_count:] and (not valid_count or len(failed_keys) >= MIN_OUTAGE_FAILURES):
            end, self.discarded_run_count = records[valid_count][0], len(records) - valid_count
            del records[valid_count:]
        self._file.truncate(end)
        for offset, query_index, digest in records:
            self._unclaimed[digest].setdefault(query_index, []).append(offset)
            self._max_loaded_index = self._max_index = max(self._max_index, query_index)

    def _scan_records(self) -> Iterator[tuple[int, bytes]]:
        offset = len(MAGIC)
        while body := self._read_record(offset):
            yield offset, body
            offset += FRAME_HEADER.size + len(body)

    def _read_record(self, offset: int) -> bytes:
        """Return the body of the record at `offset`, or empty bytes if it is incomplete or corrupt."""
        available_bytes = os.fstat(self._file.fileno()).st_size - offset - FRAME_HEADER.size
        if available_bytes < 0:
            return b""
        self._file.seek(offset)
        length, checksum = FRAME_HEADER.unpack(self._file.read(FRAME_HEADER.size))
        body = self._file.read(length) if length <= available_bytes else b""
        return body if zlib.crc32(body) == checksum else b""

    def _pop_results(self, key: JournalKey) -> list[RunResult]:
        query_index, digest = key
        offsets = self._unclaimed[digest].pop(query_index, []) if digest in self._unclaimed else []
        return [_decode_record(self._read_record(offset)) for offset in offsets]

    def _write(self, data: bytes) -> None:
        remaining = memoryview(data)
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
            if time.monotonic() - self._last_sync_time > SYNC_INTERVAL_SECONDS:
                os.fsync(self._file.fileno())
                self._last_sync_time = time.monotonic()
        except OSError as error:
            raise RunError(
                f"Cannot write {self._path}: {error.strerror}. "
                "The earlier queries are saved: free some disk space, and run again with --resume."
            ) from None


def _encode_record(key: JournalKey, run: RunResult) -> bytes:
    if isinstance(run, Failure):
        kind = (
            INVALID_VALUES_KIND
            if run.has_invalid_values
            else SHARED_FAILURE_KIND
            if run.is_shared
            else FAILED_KIND
        )
        return RECORD_HEADER.pack(*key, kind) + run.message.encode(errors="replace")
    shape = struct.pack(f"<B{run.ndim}Q", run.ndim, *run.shape)
    values = run.astype(run.dtype.newbyteorder("<"), copy=False)
    return RECORD_HEADER.pack(*key, run.dtype.char.encode()) + shape + values.tobytes()


def _decode_record(body: bytes) -> RunResult:
    kind, data = RECORD_HEADER.unpack_from(body)[2], body[RECORD_HEADER.size :]
    if kind in FAILURE_KINDS:
        return Failure(data.decode(), has_invalid_values=kind == INVALID_VALUES_KIND)
    shape = struct.unpack_from(f"<{data[0]}Q", data, 1)
    return np.frombuffer(data, "<" + kind.decode(), offset=1 + 8 * len(shape)).reshape(shape)

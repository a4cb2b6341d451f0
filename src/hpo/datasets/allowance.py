"""Refuses a compressed file that would fill the disk or the memory, before it is expanded."""

import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpo.core.errors import InputError
from hpo.core.formatting import count

MOST_BYTES, MOST_FILES = 500 * 10**9, 5_000_000
LARGEST_RATIO, _ANY_RATIO_UP_TO_BYTES = 100, 10**9
"""An archive of images is hardly smaller than they are. One that is a hundredth of that is made to fill disks."""
BYTES_OF_A_CELL = 8
_BYTES_AT_A_TIME = 2**26


class Allowance:
    """Counts what a file unpacks to, and refuses it as soon as that is too much. `folder` is where that is written."""

    def __init__(self, file: Path, folder: Path | None = None) -> None:
        self._file, self._bytes, self._files = file, 0, 0
        self._most = min(MOST_BYTES, max(_ANY_RATIO_UP_TO_BYTES, LARGEST_RATIO * file.stat().st_size))
        self._folder, self._free = folder, shutil.disk_usage(folder).free if folder else MOST_BYTES

    def take(self, size: int, files: int = 1) -> None:
        self._bytes, self._files = self._bytes + size, self._files + files
        if self._bytes > self._most or self._files > MOST_FILES:
            raise InputError(
                f"{self._file} unpacks to more than {count(self._most)}B, or {MOST_FILES:,} files or rows, the limit "
                "for a file of its size. If you trust it, unpack it yourself, and name that folder or CSV file."
            )
        if self._bytes > self._free:
            raise InputError(
                f"{self._file} unpacks to more than the {count(self._free)}B that are free in {self._folder}. Set "
                "HPO_CACHE to a folder with room."
            )

    def take_zip(self) -> None:
        """Counts the whole of a file that is a zip inside, as an `.npz` file and a workbook are."""
        with zipfile.ZipFile(self._file) as archive:
            self.take(sum(member.file_size for member in archive.infolist()))

    def take_parquet(self) -> None:
        """Counts the whole of a Parquet file, from its metadata and from the lengths of the values that rows share."""
        from pyarrow import parquet

        metadata = parquet.read_metadata(self._file)
        chunks = []
        for group in range(metadata.num_row_groups):
            self.take(0, files=metadata.row_group(group).num_rows)
            for column in range(metadata.num_columns):
                chunk = metadata.row_group(group).column(column)
                width = max(metadata.schema.column(column).length, BYTES_OF_A_CELL)
                self.take(max(chunk.total_uncompressed_size, chunk.num_values * width), files=0)
                if chunk.physical_type == "BYTE_ARRAY" and chunk.num_values:
                    chunks.append((group, chunk))
        for group, chunk in chunks:
            counted = chunk.total_uncompressed_size
            for size in _shared_sizes(self._file, metadata, group, chunk):
                self.take(max(0, size - counted), files=0)
                counted = max(0, counted - size)


def _shared_sizes(file: Path, metadata: Any, group: int, chunk: Any) -> Iterator[int]:
    """The expanded size of each batch of a column's chunk, whose metadata counts a value or a prefix only once."""
    from pyarrow import compute, parquet, types

    name, stored = chunk.path_in_schema, chunk.total_uncompressed_size
    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each row may be as large as all that is stored.
        dictionaries, rows = [], _BYTES_AT_A_TIME // stored
    elif chunk.has_dictionary_page:
        dictionaries, rows = [name], metadata.row_group(group).num_rows * _BYTES_AT_A_TIME // stored
    else:
        return
    table = parquet.ParquetFile(file, metadata=metadata, read_dictionary=dictionaries)
    for batch in table.iter_batches(min(max(rows, 1), 2**16), [group], [name]):
        values = batch.column(0)
        while types.is_nested(values.type):
            values = values.field(0) if types.is_struct(values.type) else values.values
        if types.is_dictionary(values.type):
            yield compute.binary_length(values.dictionary).take(values.indices).sum().as_py() or 0
        else:
            yield values.nbytes

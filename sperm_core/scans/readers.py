"""Opening a scan with the reader of its format, which is imported only then."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from sperm_core.formats.czi import CZI_MAGIC, opened_czi
from sperm_core.formats.damage import faults_as_damage
from sperm_core.scans.czi import CziScan, is_czi_scan
from sperm_core.scans.scan import Scan
from sperm_core.scans.tiff import TiffScan, is_tiff_scan

CZI, DICOM, MRXS = ".czi", ".dcm", ".mrxs"
_OF_OPENSLIDE = (".ndpi", MRXS, DICOM)
ALWAYS_SCANS = (".svs", *_OF_OPENSLIDE)
MAYBE_SCANS = (".tif", ".tiff", ".btf", ".tf2", ".tf8", CZI)
READ_FROM_DISK = (*_OF_OPENSLIDE, CZI)
"""Their readers take a path, and no open file."""


@contextmanager
def open_scan(source: Path | BinaryIO) -> Iterator[Scan]:
    """Raise a fault of the file as an InputError, also while it is read."""
    suffix = source.suffix.lower() if isinstance(source, Path) else ""
    with _as_file(source) as file, faults_as_damage("scan"):
        if suffix == CZI:
            with opened_czi(file) as reader:
                yield CziScan(reader)
        elif isinstance(source, Path) and suffix in _OF_OPENSLIDE:
            from sperm_core.scans.openslide import OpenSlideScan

            with closing(OpenSlideScan(source)) as scan:
                yield scan
        else:
            yield TiffScan(file)


def holds_scan(source: Path | BinaryIO) -> bool:
    """Tell whether a TIFF or a CZI is a scan rather than a field."""
    with _as_file(source) as file, faults_as_damage("image"):
        is_czi = file.read(len(CZI_MAGIC)) == CZI_MAGIC
        file.seek(0)
        return is_czi_scan(file) if is_czi else is_tiff_scan(file)


def _as_file(source: Path | BinaryIO) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else source

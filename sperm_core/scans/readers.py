"""Opening a scan with the reader of its format, which is imported only then."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sperm_core.base.errors import InputError
from sperm_core.formats.czi import CZI_MAGIC, opened_czi
from sperm_core.formats.damage import faults_as_damage
from sperm_core.scans.czi import CziScan, is_czi_scan
from sperm_core.scans.scan import Scan
from sperm_core.scans.tiff import TiffScan, is_tiff_scan

ALWAYS_SCANS = (".svs", ".ndpi", ".mrxs")
TIFFS = (".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8")
MAYBE_SCANS = (*TIFFS[1:], ".czi")
_WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"
_ROWS = 0x0028_0010

# Its warnings quote the file's values, which may name the patient.
warnings.filterwarnings("ignore", module="pydicom")


class NeedsPathError(InputError):
    """Only a TIFF that is a plain grid of tiles is read from an open file."""


@contextmanager
def open_scan(source: Path | BinaryIO) -> Iterator[Scan]:
    """Raise a fault of the file as an InputError, also while it is read."""
    with _as_file(source) as file, faults_as_damage("scan"):
        suffix = source.suffix.lower() if isinstance(source, Path) else ".tif"
        if suffix == ".czi":
            with opened_czi(file) as reader:
                yield CziScan(reader)
            return
        if suffix not in (*TIFFS, *ALWAYS_SCANS) and not read_dicom_part(file).kind:
            raise InputError("Of DICOM, only whole-slide scans are read. Save it as TIFF or PNG.")
        tiff = TiffScan(file) if suffix in TIFFS else None
        if tiff and not tiff.needs_stitching and (tiff.is_tiled or isinstance(source, Path)):
            yield tiff
        elif isinstance(source, Path):
            from sperm_core.scans.openslide import OpenSlideScan

            with closing(OpenSlideScan(source, tiff)) as scan:
                yield scan
        else:
            raise NeedsPathError


def holds_scan(source: Path | BinaryIO) -> bool:
    """Tell whether a TIFF or a CZI is a scan rather than a field."""
    with _as_file(source) as file, faults_as_damage("image"):
        is_czi = file.read(len(CZI_MAGIC)) == CZI_MAGIC
        file.seek(0)
        return is_czi_scan(file) if is_czi else is_tiff_scan(file)


class DicomPart(NamedTuple):
    series: str
    is_picture: bool
    """An index, an annotation or a report is none."""
    kind: str | None
    """Of a scan's picture: VOLUME for a level of its pyramid, or LABEL, or OVERVIEW."""


def read_dicom_part(file: BinaryIO) -> DicomPart:
    from pydicom.filereader import read_partial

    with file, faults_as_damage("scan"):
        # After it comes a long list of where each tile lies.
        header = read_partial(file, stop_when=lambda tag, *_: tag > _ROWS)
        is_picture = "Rows" in header and header.get("Modality") != "SEG"
        kind = header.ImageType[2] if header.get("SOPClassUID") == _WHOLE_SLIDE else None
        return DicomPart(header.get("SeriesInstanceUID", ""), is_picture, kind)


def _as_file(source: Path | BinaryIO) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else source

"""What a DICOM file's header says of its part in a scan."""

import warnings
from typing import BinaryIO, NamedTuple

from sperm_core.formats.damage import faults_as_damage

_WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"
_ROWS = 0x0028_0010

# They quote the file's values, which may name the patient.
warnings.filterwarnings("ignore", module="pydicom")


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

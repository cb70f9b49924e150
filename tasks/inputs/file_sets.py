"""What a file's name says of its being one channel, or one depth of focus, of a field."""

import re
from typing import NamedTuple

_FOCUS = re.compile(r"(?<![a-z])(?:z|zs|zpos|zstack|zslice|slice|plane|focus|depth)[-_ =]*\d+")
_CHANNEL = re.compile(
    r"(?<![a-z])(?:(?:c|ch|chan|channel|w|d)[-_ =]*\d+|(?:r|g|b|red|green|blue)(?![a-z]))"
)


class SetName(NamedTuple):
    field: str
    """What is left of the name, which the files of one field share."""
    channel: tuple[str, ...]


def name_in_set(stem: str) -> SetName | None:
    """Split a name such as `a_z03_ch01`. Only the pictures can confirm what it suggests."""
    name = stem.casefold()
    field = _CHANNEL.sub("*", _FOCUS.sub("*", name))
    return SetName(field, tuple(_CHANNEL.findall(name))) if field != name else None

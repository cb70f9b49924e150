"""Finding the files of a slide that show one field: a file for each channel, or for each focus."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from sperm_core.base.wording import listed
from sperm_core.formats.focus_stacks import SAME_SCENE
from tasks.inputs.file_kinds import name_in_set
from tasks.stages.ingest import Ingested
from tasks.stages.looks import Look

_SAME_SCENE_UNNAMED = 0.9
"""For files whose names say nothing. Dust on the camera alone must not reach it."""
_SAME_SCENE_OTHER_CHANNEL = 0.4
"""A blue stain hardly shows in the blue channel, which may correlate with the others at 0.5."""


@dataclass(frozen=True)
class _Picture:
    field_id: str
    stem: str
    digest: str
    look: Look
    channel: tuple[str, ...]
    is_corrected: bool


@dataclass
class SameFields:
    left_out: set[str] = field(default_factory=set)
    """The ids of the fields that another file shows better."""
    failures: dict[str, str] = field(default_factory=dict)
    """By field."""
    notes: list[str] = field(default_factory=list)


def find_same_fields(ingested: dict[str, Ingested], corrected: Collection[str]) -> SameFields:
    """Keep one file of each field: one whose digest is `corrected`, or else the sharpest."""
    candidates: dict[str | None, list[_Picture]] = defaultdict(list)
    for stem, file in sorted(ingested.items()):
        name = name_in_set(stem)
        for found in file.fields:
            if found.look and found.look.sketch and found.digest:
                is_corrected = bool(found.correction) or found.digest in corrected
                channel = name.channel if name else ()
                candidates[name.field if name else None].append(
                    _Picture(found.field_id, stem, found.digest, found.look, channel, is_corrected)
                )
    same = SameFields()
    for shared_name, pictures in candidates.items():
        for scene in _scenes(pictures, SAME_SCENE if shared_name else _SAME_SCENE_UNNAMED):
            _choose(scene, same)
    return same


def _scenes(pictures: list[_Picture], least_likeness: float) -> Iterator[list[_Picture]]:
    """Group the pictures that resemble each other, directly or through the depths between."""
    sketches = np.array([picture.look.unit_sketch() for picture in pictures])
    scene_of = np.arange(len(pictures))
    for number, sketch in enumerate(sketches):
        likenesses = sketches[:number] @ sketch
        for earlier in np.flatnonzero(likenesses >= _SAME_SCENE_OTHER_CHANNEL):
            pair = [pictures[earlier], pictures[number]]
            is_alike = likenesses[earlier] >= least_likeness or _are_channels(pair)
            if is_alike and pair[0].stem != pair[1].stem:
                scene_of[scene_of == scene_of[number]] = scene_of[earlier]
    # Channels may only be numbered, as in `a_1` to `a_3`. Two that agree vouch for the third.
    by_prefix = defaultdict(list)
    for number, picture in enumerate(pictures):
        by_prefix[picture.stem[:-1]].append(number)
    for trio in (numbers for numbers in by_prefix.values() if len(numbers) == 3):
        are_alike = (sketches[trio] @ sketches[trio].T).min() >= _SAME_SCENE_OTHER_CHANNEL
        are_grey = all(pictures[number].look.is_one_channel for number in trio)
        if are_alike and are_grey and len(set(scene_of[trio])) == 2:
            scene_of[trio] = scene_of[trio[0]]
    for scene in np.unique(scene_of):
        members = [pictures[number] for number in np.flatnonzero(scene_of == scene)]
        # Exact copies keep their rows, as `duplicate_field`.
        if len({member.digest for member in members}) > 1:
            yield members


def _are_channels(pictures: list[_Picture]) -> bool:
    are_named_apart = len({picture.channel for picture in pictures}) > 1
    return are_named_apart and all(picture.look.is_one_channel for picture in pictures)


def _choose(scene: list[_Picture], same: SameFields) -> None:
    ids = listed([picture.field_id for picture in scene])
    if _are_channels(scene):
        message = (
            f"{ids} are the colour channels of one field, each in a file of its own. Export the "
            "field as one RGB image."
        )
        same.failures |= {picture.field_id: message for picture in scene}
        return
    in_colour = [picture for picture in scene if not picture.look.is_one_channel]
    corrected = [picture for picture in scene if picture.is_corrected]
    kept = corrected or [max(in_colour or scene, key=lambda picture: picture.look.merit)]
    kept_ids = [picture.field_id for picture in kept]
    same.left_out |= {picture.field_id for picture in scene} - set(kept_ids)
    same.notes.append(
        f"{ids} show one field. Only {listed(kept_ids)} is used, since it is "
        f"{'corrected' if corrected else 'the sharpest'}. To use all, set preprocess.tiff_pages "
        "to fields."
    )

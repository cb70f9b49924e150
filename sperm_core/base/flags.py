"""Doubts about a sperm, as its `flags` column names them."""

from collections.abc import Mapping
from enum import StrEnum
from typing import TypeVar

AnyFlag = TypeVar("AnyFlag", bound=StrEnum)


class Flag(StrEnum):
    """Why a measurement is null, or is to be doubted."""

    POOR_IMAGE = "poor_image"
    NO_HEAD = "no_head"
    HEAD_AT_BORDER = "head_at_border"
    HEAD_NEAR_BORDER = "head_near_border"
    DEGENERATE_HEAD = "degenerate_head"
    HEAD_IN_PIECES = "head_in_pieces"
    HEAD_PARTS_UNCLEAR = "head_parts_unclear"
    NO_MIDPIECE = "no_midpiece"
    MIDPIECE_AT_BORDER = "midpiece_at_border"
    DEGENERATE_MIDPIECE = "degenerate_midpiece"
    MIDPIECE_END_UNSEEN = "midpiece_end_unseen"
    NO_TAIL = "no_tail"
    TAIL_LEAVES_FIELD = "tail_leaves_field"
    LITTLE_TAIL_SEEN = "little_tail_seen"
    TAIL_TIP_UNSEEN = "tail_tip_unseen"
    DEGENERATE_TAIL = "degenerate_tail"
    TAIL_GAP_BRIDGED = "tail_gap_bridged"
    TAIL_PARTLY_TRACED = "tail_partly_traced"
    TAIL_CLUMPED = "tail_clumped"
    UNCERTAIN_TAIL = "uncertain_tail"


def raised(doubts: Mapping[AnyFlag, object]) -> tuple[str, ...]:
    """List the names of the flags whose condition is true."""
    return tuple(flag.value for flag, is_raised in doubts.items() if is_raised)

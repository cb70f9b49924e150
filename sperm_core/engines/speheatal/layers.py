"""The channels that this engine's segment stage hands to its untangle stage. All are int16."""

HEADS = 0
"""The number of the head at each pixel, from 1, or 0."""
TAILS = 1
DYE = 2
STAIN = 3
"""Optical density in `STAIN_STEP`s: all of it in heads, that of thin things near tails, else 0."""
N_LAYERS = 4

STAIN_STEP = 0.002

QUALITY = "quality"
"""A key of the details: the IoU that SAM expects of each head."""
REFUSAL = "refusal"
"""Another: why the field cannot be analysed, or None. Labels may still be given for it."""

"""Building segment-anything's model from a checkpoint."""

from functools import lru_cache, partial
from pathlib import Path

import torch
from segment_anything import sam_model_registry
from segment_anything.modeling import Sam
from segment_anything.modeling.image_encoder import Attention, get_rel_pos
from torch.nn.functional import scaled_dot_product_attention

from sperm_core.engines.speheatal.sam.checkpoint import not_sam, read_checkpoint
from sperm_core.engines.versions import file_version

_BY_WIDTH = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}
_PIXEL_MEAN, _PIXEL_SD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def architecture(file: Path) -> str:
    """segment-anything's name for the model in this file. No weights are read."""
    positions = read_checkpoint(file).get("image_encoder.pos_embed")
    if not isinstance(positions, torch.Tensor) or positions.shape[-1] not in _BY_WIDTH:
        raise not_sam(file)
    return _BY_WIDTH[positions.shape[-1]]


def load_sam(file: Path, device: torch.device) -> Sam:
    """Load once per process, and again when the file changes."""
    return _load_version(file, device, architecture(file), file_version(file))


@lru_cache(maxsize=1)
def _load_version(file: Path, device: torch.device, name: str, _version: object) -> Sam:
    with torch.device("meta"):
        sam = sam_model_registry[name]()
    try:
        sam.load_state_dict(read_checkpoint(file), assign=True)
    except RuntimeError as error:
        raise not_sam(file) from error
    # These two are in no checkpoint.
    sam.pixel_mean, sam.pixel_std = torch.tensor([_PIXEL_MEAN, _PIXEL_SD])[..., None, None]
    for block in sam.image_encoder.blocks:
        block.attn.forward = partial(attend_head_by_head, block.attn)
    return sam.requires_grad_(False).to(device, torch.float32)


def attend_head_by_head(layer: Attention, tokens: torch.Tensor) -> torch.Tensor:
    """Do what `layer` does, without its three tables of 0.8 GB for all pairs of patches."""
    n_windows, height, width, _ = tokens.shape
    by_head = layer.qkv(tokens).view(n_windows, 1, height * width, 3, layer.num_heads, -1)
    rows = get_rel_pos(height, height, layer.rel_pos_h)
    columns = get_rel_pos(width, width, layer.rel_pos_w)
    attended = []
    for query, key, value in by_head.permute(4, 3, 0, 1, 2, 5):
        grid = query.reshape(n_windows, height, width, -1)
        by_row = torch.einsum("nyxc,ykc->nyxk", grid, rows).contiguous()
        by_column = torch.einsum("nyxc,xkc->nyxk", grid, columns).contiguous()
        bias = by_row[..., :, None] + by_column[..., None, :]
        bias = bias.view(n_windows, 1, height * width, height * width)
        attended.append(scaled_dot_product_attention(query, key, value, bias))
    return layer.proj(torch.cat(attended, dim=-1).view(tokens.shape))

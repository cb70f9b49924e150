"""SAM's weights: fetched by name from Hugging Face, or read from a file in either layout."""

import pickle
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file

from sperm_core.base.errors import InputError
from sperm_core.engines.settings import SegmentSettings

_FILE = "model.safetensors"
# Commits are fixed, so that a name means the same weights in every run.
_PUBLISHED = {
    "vit-b": ("facebook/sam-vit-base", "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f"),
    "vit-l": ("facebook/sam-vit-large", "6851e0441005b0fb96f2cc4dfac472f3d1b14af1"),
    "vit-h": ("facebook/sam-vit-huge", "87aecf0df4ce6b30cd7de76e87673c49644bdf67"),
}
# From Hugging Face's names to those of segment-anything, in this order.
_RENAMED = (
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"neck\.conv1", "neck.0"),
    (r"neck\.layer_norm1", "neck.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    (r"\.mask_embed\.conv1", ".mask_downscaling.0"),
    (r"\.mask_embed\.layer_norm1", ".mask_downscaling.1"),
    (r"\.mask_embed\.conv2", ".mask_downscaling.3"),
    (r"\.mask_embed\.layer_norm2", ".mask_downscaling.4"),
    (r"\.mask_embed\.conv3", ".mask_downscaling.6"),
    (r"\.point_embed\.", ".point_embeddings."),
    (r".*\.positional_embedding", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"(prediction_head|mlps\.\d)\.layers\.0", r"\1.layers.1"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.2"),
    (r"layer_norm", "norm"),
)


def checkpoint_file(settings: SegmentSettings) -> Path:
    """Find SAM's weights, and download them on first use. After that no request is made."""
    if settings.weights:
        return Path(settings.weights)
    repository, commit = _PUBLISHED[settings.sam]
    if isinstance(cached := try_to_load_from_cache(repository, _FILE, revision=commit), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, _FILE, revision=commit, token=False))
    # Its HTTP client's errors share no base with those of the disk.
    except Exception as error:
        raise InputError(
            f"SAM {settings.sam} is not on this machine, and could not be downloaded "
            f"({type(error).__name__}). Check the network and the free disk space, or download "
            f"https://huggingface.co/{repository}/resolve/{commit}/{_FILE} elsewhere and pass "
            "--set segment.weights=FILE."
        ) from error


def read_checkpoint(file: Path) -> dict[str, torch.Tensor]:
    """Read tensors under segment-anything's names. Workers share the mapped file's memory."""
    if not file.is_file():
        raise InputError(f"There are no weights at {file}. Check the path.")
    try:
        if file.suffix.lower() in (".pth", ".pt"):
            # Tensors only: a checkpoint is a pickle, which could otherwise run code.
            tensors = torch.load(file, "cpu", weights_only=True, mmap=True)
        else:
            tensors = load_file(file)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise not_sam(file) from error
    if not isinstance(tensors, dict):
        raise not_sam(file)
    if "vision_encoder.pos_embed" not in tensors:
        return tensors
    return {_original_name(name): tensor for name, tensor in tensors.items()}


def not_sam(file: Path) -> InputError:
    return InputError(
        f"{file} is not a whole checkpoint of SAM. Give segment.weights an original one, such as "
        "sam_vit_b_01ec64.pth, or the model.safetensors of facebook/sam-vit-base, -large or "
        '-huge. To fetch SAM by name instead, pass --set segment.weights="".'
    )


def _original_name(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name

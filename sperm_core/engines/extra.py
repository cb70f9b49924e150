"""The `torch` extra: what a GPU, training, and the papers' engines need."""

from importlib.util import find_spec

from sperm_core.base.errors import InputError

HOW_TO_INSTALL = 'Install it with `pip install ".[torch]"` in spermflow\'s folder.'
_MODULES = ("torch", "torchvision", "segment_anything", "huggingface_hub")


def has_pytorch() -> bool:
    return find_spec("torch") is not None


def require_extra(purpose: str) -> None:
    """Raise InputError unless the whole extra is installed."""
    if not all(map(find_spec, _MODULES)):
        raise InputError(f"{purpose} needs the `torch` extra. {HOW_TO_INSTALL}")

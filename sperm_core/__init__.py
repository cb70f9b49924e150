"""The science of spermflow: arrays in, arrays and frozen dataclasses out.

`analyse` does one field. docs/developing.md says what each subpackage holds.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sperm_core.field_analysis import analyse

__all__ = ["analyse"]


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and most commands never need it.
    if name == "analyse":
        from sperm_core.field_analysis import analyse

        return analyse
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

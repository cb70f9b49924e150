"""Importing this sets up the process of which a run's own Dask workers are copies."""

import gc
from importlib import import_module

from tasks.processes.quick_start import start_quickly

_MODULES = (
    *("distributed", "flows.cluster.remote", "flows.cluster.mapper", "flows.cluster.checks"),
    *("sperm_core.field_analysis", "sperm_core.overlap.duplicates"),
    *("sperm_core.engines.parts.segment", "sperm_core.engines.parts.untangle"),
)

start_quickly()
for _name in _MODULES:
    import_module(_name)
# The copies then share these pages, since no search for garbage writes to them.
gc.freeze()

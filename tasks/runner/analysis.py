"""Working out which analysis a run would do."""

from collections.abc import Mapping
from typing import Any

from sperm_core.base.errors import InputError
from sperm_core.engines.registry import DEFAULT_ENGINE, engine_named
from sperm_core.engines.spec import Engine
from sperm_core.settings import Settings, make_settings
from tasks.stages.code_digest import code_digest, weights_digests
from tasks.storage.digests import file_digest
from tasks.store.analysis import CACHED_STAGES, Analysis


def describe_analysis(
    stored: Analysis | None, engine: str | None, given: Mapping[str, Any]
) -> Analysis:
    """What this run would do: the stored choices, overridden by the new ones."""
    known = Settings().flat()
    inherited = {k: v for k, v in stored.given.items() if k in known} if stored else {}
    merged = {**inherited, **given}
    settings = make_settings(merged)
    flat = settings.flat()
    engine = engine or (stored.engine if stored else DEFAULT_ENGINE)
    method = engine_named(engine, settings.segment, settings.untangle)
    weights_file = method.weights_file(settings.segment)
    try:
        weights = {"segment.weights": file_digest(weights_file)} if weights_file else {}
    except OSError as error:
        raise InputError(
            f"Cannot read the weights {error.filename}: {error.strerror}. Check segment.weights."
        ) from error
    code = {}
    for stage in CACHED_STAGES:
        modules = stage_modules(stage, method)
        code[stage] = code_digest(*modules)
        # The engine's own weights are above, where the user may have given others.
        if stage != "segment":
            weights |= {
                f"{stage}.{name}": digest for name, digest in weights_digests(*modules).items()
            }
    return Analysis(
        engine=engine,
        given={name: flat[name] for name in merged},
        settings=flat,
        weights=weights,
        code=code,
    )


def stage_modules(stage: str, engine: Engine) -> list[str]:
    """List what a stage depends on. A change to another engine leaves its results as they are."""
    modules = [f"tasks.stages.{stage}", "tasks.store.stacks", "tasks.storage.stack"]
    if stage in ("segment", "untangle"):
        modules.append(f"{engine.package}.{stage}")
    modules += {"untangle": ["tasks.store.corrections"], "measure": ["tasks.storage.parquet"]}.get(
        stage, []
    )
    return modules

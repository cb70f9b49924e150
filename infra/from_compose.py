"""The services of `compose.yaml`, moved from their containers to loopback and one folder."""

import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from infra.service import HERE, LOOPBACK

CONTAINER_PORTS = {"prefect-server": 4200, "postgres": 5432, "dask-scheduler": 8786, "s3": 8333}
_VARIABLE = re.compile(r"\$\{(\w+):[?-][^}]*\}")


@dataclass(frozen=True)
class Compose:
    folder: Path
    first_port: int
    variables: dict[str, str] = field(repr=False)

    def port(self, service: str) -> int:
        return self.first_port + list(CONTAINER_PORTS).index(service)

    def command(self, service: str) -> list[str]:
        words = [self._moved(word) for word in shlex.split(self._services[service]["command"])]
        # Whatever address it gives the scheduler, a Dask worker listens on all by default.
        return [*words, "--host", LOOPBACK] if words[:2] == ["dask", "worker"] else words

    def environment(self, service: str) -> dict[str, str]:
        given = self._services[service]["environment"]
        return {name: self._moved(value) for name, value in given.items()}

    @cached_property
    def _services(self) -> dict[str, Any]:
        return yaml.safe_load((HERE / "compose.yaml").read_text())["services"]

    def _moved(self, text: str) -> str:
        moves = {
            "0.0.0.0": LOOPBACK,
            "/run/secrets": str(self.folder / "secrets"),
            "/etc/spermflow": str(self.folder),
            "/home/spermflow/.prefect": str(self.folder / "prefect-server"),
        }
        for service, port in CONTAINER_PORTS.items():
            moves[f"{service}:{port}"] = f"{LOOPBACK}:{self.port(service)}"
            moves[str(port)] = str(self.port(service))
        anywhere = "|".join(rf"(?<!\d){re.escape(place)}(?!\d)" for place in moves)
        text = re.sub(anywhere, lambda found: moves[found[0]], text)
        return _VARIABLE.sub(lambda found: self.variables[found[1]], text)

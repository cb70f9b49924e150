"""Artifacts: what one stage made of one slide, kept under a digest of all that went into it."""

import secrets
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, Field

from tasks.store.layout import attempt_folder, manifest_path
from tasks.store.store import Store, encode

Files = Mapping[str, bytes]


class Failure(BaseModel):
    """Why a field has no result."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    message: str
    transient: bool = Field(False, validation_alias="passing", serialization_alias="passing")
    """It may not happen again: a lost worker or a storage fault, rather than a corrupt file."""


class Artifact(BaseModel):
    """The manifest. An artifact exists once this does, and only while its files are whole."""

    stage: str
    key: str
    attempt: str
    sizes: dict[str, int]
    failures: dict[int, Failure]
    """By the field's place among the slide's images, from this stage and all before it."""
    parts: list["Artifact"] = Field([], exclude_if=lambda parts: not parts)
    """Of a scan, the artifact of each tile. Only the slide's record holds such a list of them."""

    @classmethod
    def of_parts(cls, stage: str, key: str, parts: list["Artifact"]) -> "Artifact":
        return cls(stage=stage, key=key, attempt="", sizes={}, failures={}, parts=parts)

    def holding(self, index: int) -> tuple["Artifact", int]:
        """Give the artifact whose files hold an image, and its place in them."""
        return (self.parts[index], 0) if self.parts else (self, index)

    @property
    def folder(self) -> str:
        return attempt_folder(self.stage, self.key, self.attempt)

    @property
    def objects(self) -> list[tuple[str, int]]:
        """The path and size of each file, and of the manifest."""
        if self.parts:
            return [sized for part in self.parts for sized in part.objects]
        files = [(f"{self.folder}/{name}", size) for name, size in self.sizes.items()]
        return [*files, (manifest_path(self.stage, self.key), len(encode(self)))]

    def read(self, store: Store, name: str) -> bytes:
        return store.read(f"{self.folder}/{name}")


Artifacts = Mapping[str, Artifact]
"""Those of one slide, by the name of their stage."""


def find_artifact(store: Store, stage: str, key: str) -> Artifact | None:
    artifact = store.load_disposable(manifest_path(stage, key), Artifact)
    return artifact if artifact and is_whole(store, artifact) else None


def is_whole(store: Store, artifact: Artifact) -> bool:
    """Zarr reads a missing chunk as zeros, which would look like a field with no sperm."""
    if artifact.parts:
        return all(is_whole(store, part) for part in artifact.parts)
    found = store.sizes(artifact.folder)
    return all(found.get(f"{artifact.folder}/{n}") == size for n, size in artifact.sizes.items())


def commit_artifact(
    store: Store, stage: str, key: str, files: Files, failures: dict[int, Failure]
) -> Artifact:
    """Write an artifact. If another run got there first, give that run's."""
    sizes = {name: len(data) for name, data in files.items()}
    ours = Artifact(
        stage=stage, key=key, attempt=secrets.token_hex(6), sizes=sizes, failures=failures
    )
    for name, data in files.items():
        store.write(f"{ours.folder}/{name}", data)
    manifest = manifest_path(stage, key)
    while not store.create(manifest, encode(ours)):
        if theirs := find_artifact(store, stage, key):
            return theirs
        store.delete(manifest)
    return ours

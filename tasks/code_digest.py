"""A digest of a stage's code, so that nobody has to remember to bump a version number."""

import ast
import hashlib
from functools import cache
from pathlib import Path

import sperm_core
from tasks.store.store import digest_of

_ROOT = Path(sperm_core.__file__).parent.parent


@cache
def code_digest(module: str, root: Path = _ROOT) -> str:
    """Of a module and all of `sperm_core` that it imports, however indirectly.

    Comments, docstrings and layout do not count. Nothing is imported to find out.
    """
    digests: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        file = root.joinpath(*name.split(".")).with_suffix(".py")
        if name not in digests and file.exists():
            digests[name], imports = _read_module(file)
            waiting += [one for one in imports if one.startswith("sperm_core.")]
    return digest_of(digests)


def file_digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


@cache
def _read_module(file: Path) -> tuple[str, list[str]]:
    tree = _WithoutDocstrings().visit(ast.parse(file.read_bytes()))
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imports += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return digest_of(ast.unparse(tree)), imports


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

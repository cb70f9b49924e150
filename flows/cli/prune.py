from flows.terminal import counted, say


def prune(store: str, /, *, yes: bool = False) -> None:
    """Free the artifacts that no published result uses. Tables and labels are never touched.

    Example: `spermflow prune results --yes`

    Parameters
    ----------
    store
        The folder or `s3://` URL that `--out` named.
    yes
        Delete. Without it, only show what would go.
    """
    from tasks.store.prune import delete_unused, find_unused
    from tasks.store.store import open_store

    opened = open_store(store)
    unused = delete_unused(opened, on_wait=say) if yes else find_unused(opened)
    amount = f"{counted(len(unused), 'file')}, {sum(unused.values()) / 1e6:.1f} MB"
    say(f"Deleted {amount}." if yes else f"Unused: {amount}. Pass --yes to delete them.")

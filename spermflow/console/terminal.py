"""Printing. Names come from users' files, so nothing is read as markup or as a control code."""

from rich.console import Console

results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
messages = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    results.print(printable(text))


def warn(text: str) -> None:
    messages.print(printable(text), style="yellow")

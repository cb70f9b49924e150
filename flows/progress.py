"""The progress bar of a run."""

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from flows.terminal import counted, messages

_SHARE_OF_TIME = {
    "ingest": 0.02,
    "preprocess": 0.05,
    "segment": 0.48,
    "untangle": 0.3,
    "measure": 0.15,
    "grade": 0,
    "publish": 0,
}


class RunProgress(Progress):
    """Counts fields, each stage by its rough share of their time."""

    def __init__(self, n_fields: int) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
        super().__init__(*columns, TimeElapsedColumn(), console=messages, refresh_per_second=2)
        self._bar = self.add_task("Starting Prefect and Dask", total=n_fields)
        self._n_fields = n_fields
        self._done: dict[tuple[str, str], int] = {}

    def reached(self, slide_key: str, stage: str, n_fields: int) -> None:
        """So many of this slide's fields are past this stage. A retry counts from 0 again."""
        gain = n_fields - self._done.get((slide_key, stage), 0)
        self._done[slide_key, stage] = n_fields
        text = f"Analysing {counted(self._n_fields, 'field')}"
        self.update(self._bar, advance=gain * _SHARE_OF_TIME[stage], description=text)

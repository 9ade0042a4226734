"""Progress bars. They go to the standard error, and vanish when they are done."""

import contextlib
from collections.abc import Callable, Iterator

from rich.progress import DownloadColumn, MofNCompleteColumn, Progress, ProgressColumn

from ortgdn.cli.output import err


@contextlib.contextmanager
def _bar(*more: ProgressColumn) -> Iterator[Progress]:
    """Not yet started, so as not to draw over the bars of a download."""
    columns = (*Progress.get_default_columns(), *more)
    bar = Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    try:
        yield bar
    finally:
        if bar.live.is_started:
            bar.stop()


@contextlib.contextmanager
def _counting(description: str, column: ProgressColumn) -> Iterator[Callable[[int, int], None]]:
    with _bar(column) as bar:
        task = bar.add_task(description)

        def show(done: int, total: int) -> None:
            bar.start()
            bar.update(task, completed=done, total=total)

        yield show


def weights_bar() -> contextlib.AbstractContextManager[Callable[[int, int], None]]:
    """Gives the `progress` of an export."""
    return _counting("Writing weights", DownloadColumn())


def tokens_bar() -> contextlib.AbstractContextManager[Callable[[int, int], None]]:
    """Gives the `progress` of an evaluation."""
    return _counting("Scoring tokens", MofNCompleteColumn())


@contextlib.contextmanager
def stage_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Gives an export's `calibration_progress`. A log gets a line for each tenth of a stage."""
    with _bar() as bar:
        task, last = bar.add_task(""), ("", 0)

        def show(stage: str, done: int, total: int) -> None:
            nonlocal last
            now = stage, 10 * done // max(total, 1)
            if err.is_terminal:
                if stage != last[0]:
                    bar.reset(task, description=stage)
                bar.update(task, completed=done, total=total)
                (bar.start if done < total else bar.stop)()
            elif now != last:
                err.print(f"{stage}: {10 * now[1]}%")
            last = now

        yield show


@contextlib.contextmanager
def layers_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives the fuser's `progress`."""
    with _bar() as bar:
        task = bar.add_task("Checking layers", total=None)
        bar.start()

        def show(done: int, total: int) -> None:
            if done < total:
                bar.update(task, completed=done, total=total)
            else:
                bar.remove_task(task)
                bar.add_task("Rewriting", total=None)

        yield show

"""Runs the vision tower on a thread of its own, so that the engine's steps go on."""

import atexit
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from ortgdn.arrays import Array
from ortgdn.engine.execution.device import Backend
from ortgdn.engine.seeing.sight import Sight
from ortgdn.errors import OrtgdnError
from ortgdn.vision.pictures import Picture
from ortgdn.vision.tower import Tower

_PATIENCE_SECONDS = 0.005
"""The longest that an idle step waits for rows, and so that a new request waits for that step."""
_encoders: "weakref.WeakSet[Encoder]" = weakref.WeakSet()


class Encoder:
    """It gives pictures their rows, one at a time. The tower loads for the first."""

    def __init__(self, sight: Sight, device: Backend, threads: int | None) -> None:
        self._sight, self._device, self._threads = sight, device, threads
        self.tower: Tower | None = None
        self._changed = threading.Condition()
        self._wanted: Sequence[Sequence[Picture]] = ()
        self._failures: dict[Picture, str] = {}
        self._running: tuple[Picture, ort.RunOptions] | None = None
        self._thread: threading.Thread | None = None
        self._turn = 0
        _encoders.add(self)

    def want(self, pictures: Sequence[Sequence[Picture]]) -> None:
        """Those of each request that waits, the oldest first. Work on any other stops."""
        if not (pictures or self._wanted):
            return
        with self._changed:
            self._wanted = pictures
            if self._running and not any(self._running[0] in own for own in pictures):
                self._running[1].terminate = True
            if pictures and not self._thread:
                self._thread = threading.Thread(target=self._work, name="tower", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Briefly, unless a picture is done before."""
        with self._changed:
            if self._thread:
                self._changed.wait(_PATIENCE_SECONDS)

    def failures(self) -> dict[Picture, str]:
        """Since the last call. Such a picture is tried again if it is wanted again."""
        if not self._failures:
            return {}
        with self._changed:
            failures, self._failures = self._failures, {}
            self._wanted = [own for own in self._wanted if failures.keys().isdisjoint(own)]
        return failures

    def stop(self) -> None:
        self.want(())
        if thread := self._thread:
            thread.join()

    def _work(self) -> None:
        while running := self._take_next():
            picture, options = running
            try:
                picture.rows, picture.pixels = self._encode(picture, options), None
            except Exception as error:  # only its own requests are to end
                with self._changed:
                    if not options.terminate:
                        self._failures[picture] = str(error) or type(error).__name__

    def _take_next(self) -> tuple[Picture, ort.RunOptions] | None:
        """The oldest request and the one with the least left take turns, as prompts do."""
        with self._changed:
            self._changed.notify_all()
            left = [
                missing
                for own in self._wanted
                if self._failures.keys().isdisjoint(own)
                if (missing := [picture for picture in own if picture.rows is None])
            ]
            if not left:
                self._running = self._thread = None
                return None
            self._turn ^= 1
            own = left[0] if self._turn else min(left, key=lambda own: sum(p.tokens for p in own))
            self._running = own[0], ort.RunOptions()
            return self._running

    def _encode(self, picture: Picture, options: ort.RunOptions) -> Array:
        assert picture.pixels is not None
        with self._device.quiet:
            self.tower = self.tower or self._sight.load_tower(self._device.name, self._threads)
            rows = self.tower(picture.pixels, options)
        if rows.shape != (wanted := (picture.tokens, self._sight.row_size)):
            raise OrtgdnError(
                f"the vision tower gives {list(rows.shape)} values where the model takes "
                f"{list(wanted)}: use the tower and the settings that came with the model"
            )
        if not np.isfinite(rows).all():
            raise OrtgdnError(
                "the vision tower gives values that are not finite: it may overflow fp16"
            )
        return rows


@atexit.register
def _stop_all() -> None:
    """A thread that came back from the runtime while Python ends would abort the process."""
    for encoder in list(_encoders):
        encoder.stop()

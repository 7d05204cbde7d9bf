"""A bound on how long a service waits for its caller."""

from __future__ import annotations

import asyncio

from mmhandoff.core.errors import DeadlineExceededError


class Patience:
    """Raises `DeadlineExceededError` from a block that has waited for `seconds`, unless it is None.

    Python 3.10 has no `asyncio.timeout`, and a new timer for every token would cost too much.
    """

    def __init__(self, rule: str, what: str, seconds: float | None) -> None:
        self._seconds, self._rule, self._what = seconds, rule, what
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._give_up: float | None = None
        self._has_run_out = False

    def __enter__(self) -> Patience:
        self.renew()
        return self

    def renew(self) -> None:
        """Start the wait again."""
        if self._seconds is not None:
            self._give_up = self._loop.time() + self._seconds
            if self._timer is None and (task := asyncio.current_task()):
                self._set_timer(task, self._give_up)

    def pause(self) -> None:
        """Until `renew`, the service is not waiting for its caller."""
        self._give_up = None

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        if self._has_run_out and kind is asyncio.CancelledError:
            message = f"{self._what} for {self._seconds:g} s"
            raise DeadlineExceededError(self._rule, message) from None

    def _set_timer(self, task: asyncio.Task[object], when: float) -> None:
        self._timer = self._loop.call_at(when, self._look, task, when)

    def _look(self, task: asyncio.Task[object], when: float) -> None:
        self._timer = None
        if self._give_up == when:
            self._has_run_out = True
            task.cancel()
        elif self._give_up is not None:
            self._set_timer(task, self._give_up)

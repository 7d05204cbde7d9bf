"""A bound on how long a service waits for its caller."""

from __future__ import annotations

import asyncio

from mmhandoff.core.errors import DeadlineExceededError


class Patience:
    """Raises `DeadlineExceededError` from a block that has waited for `seconds`, unless it is None.

    Python 3.10 has no `asyncio.timeout`, and its `wait_for` would start a task for every token.
    """

    def __init__(self, seconds: float | None, rule: str, what: str) -> None:
        self._seconds, self._rule, self._what = seconds, rule, what
        self._timer: asyncio.TimerHandle | None = None
        self._has_run_out = False

    def __enter__(self) -> Patience:
        self.renew()
        return self

    def renew(self) -> None:
        """Start the wait again."""
        if self._timer:
            self._timer.cancel()
        if self._seconds is not None and (task := asyncio.current_task()):
            self._timer = task.get_loop().call_later(self._seconds, self._run_out, task)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        if self._has_run_out and kind is asyncio.CancelledError:
            message = f"{self._what} for {self._seconds:g} s"
            raise DeadlineExceededError(self._rule, message) from None

    def _run_out(self, task: asyncio.Task[object]) -> None:
        self._has_run_out = True
        task.cancel()

"""How long an answer may be before its mRoPE positions run out."""

from __future__ import annotations

from dataclasses import dataclass

from mmhandoff.core.errors import LimitExceededError
from mmhandoff.core.tensor import Array


@dataclass(frozen=True)
class RotaryTable:
    """The positions for which an engine has computed rotary embeddings.

    Pruned rows keep their positions, so the table can run out before the context does. A position
    past its end kills an engine on a CPU, and reads other memory on a GPU.
    """

    engine: str
    trained_positions: int
    context_tokens: int

    def longest_answer(self, positions: Array) -> int | None:
        """The most new tokens that have a position, or None if the context ends first.

        `positions` are the prompt's, followed by the first new token's.
        """
        size = max(self.trained_positions, self.context_tokens)
        # The last token of an answer is not fed back, so it needs no position.
        most = 0 if positions[:, :-1].max() >= size else size - int(positions[0, -1]) + 1
        return most if most < self.context_tokens - (positions.shape[1] - 1) else None

    def require_room(self, positions: Array, max_tokens: int | None) -> int | None:
        """Refuses an answer that could outrun the table, and returns `longest_answer`.

        With no `max_tokens`, the answer may run to the end of the context.
        """
        most = self.longest_answer(positions)
        if most is not None and not 0 < (max_tokens or 0) <= most:
            remedy = f"set max_tokens to {most} or less" if most else "shorten it"
            raise LimitExceededError(
                "limit.positions",
                f"the pruned prompt's positions, with its answer's, would pass the last that "
                f"{self.engine} has for this model; {remedy}",
                "mrope.positions",
            )
        return most

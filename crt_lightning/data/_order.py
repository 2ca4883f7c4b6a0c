"""Which problems each step gets."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from crt_lightning._seeds import derive_seed
from crt_lightning.data._table import ProblemTable
from crt_lightning.rollouts import Problem


class StepBatches:
    """One shuffle of all sources together for each epoch. Rows left over at an epoch's end wait for the next.

    The position is the number of finished steps, so there is nothing to save or to get wrong on resuming.
    """

    def __init__(self, table: ProblemTable, batch_size: int, steps_done: Callable[[], int]) -> None:
        self._table, self._batch_size, self._steps_done = table, batch_size, steps_done

    def __len__(self) -> int:
        return len(self._table) // self._batch_size

    def __iter__(self) -> Iterator[list[Problem]]:
        # Lightning ends the epoch after `len` batches.
        while True:
            yield self.batch(self._steps_done())

    def batch(self, steps_done: int) -> list[Problem]:
        epoch, index = divmod(steps_done, len(self))
        order = np.random.default_rng(derive_seed("order", epoch)).permutation(len(self._table))
        return self._table.take(order[index * self._batch_size :][: self._batch_size].tolist())

    # These two tell Lightning that resuming inside an epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

"""The two programs of a step, traced once for each shape of batch."""

import dataclasses
import functools
from typing import Any

import jax

from nnlab.compilation.programs import Program, trace_program
from nnlab.networks.batch import Batch, batch_shapes, layout_of
from nnlab.training import optimizers, step
from nnlab.training.placement import Placement
from nnlab.training.step import State
from nnlab.training.task import Task


@dataclasses.dataclass
class StepPrograms:
    """Traces the gradient and the update from shapes alone, and keeps them.

    Attributes:
        task: What a step computes.
        optimizer: An optimiser, or a function of the member's hyperparameters.
        ema: The decay of the moving average, if there is one.
        batch_size: The number of rows in a full batch.
        member: The shapes of one member, as `chunk` describes it.
        state: The shapes of one member's state.
        placement: The devices, whose mesh axes the traced code may name.
    """

    task: Task
    optimizer: Any
    ema: float | None
    batch_size: int
    member: dict[str, Any]
    state: State
    placement: Placement
    _traced: dict[Any, tuple[Program, Program]] = dataclasses.field(default_factory=dict)
    _shared_update: Program | None = None

    def for_batch(self, batch: Batch, rows: int) -> tuple[Program, Program]:
        """Return the gradient and the update for so many rows like those of `batch`."""
        shapes = batch_shapes(batch, rows)
        if (layout := layout_of(shapes)) not in self._traced:
            with self.placement.scope():
                self._traced[layout] = self._trace(shapes)
        return self._traced[layout]

    def placed(self, batch: Batch, rows: int) -> tuple[Program, Program]:
        """Like `for_batch`, with the arrays that the programs hold on the devices."""
        programs = self.placement.put_constants(self.for_batch(batch, rows))
        self._traced[layout_of(batch_shapes(batch, rows))] = programs
        return programs

    def _trace(self, batch: Batch) -> tuple[Program, Program]:
        # Later on, the thread that reads the data may use NumPy's generator at any time.
        trace = functools.partial(trace_program, refuse_randomness=not self._traced)
        first, last = (self.member, self.state), (self.member["key"], batch)
        gradient = trace(functools.partial(_gradient, self.task, self.batch_size), *first, *last)
        metrics, *others = gradient.computation.shapes
        function = functools.partial(_update, self.task, self.optimizer, self.ema)
        args = *first, (metrics["loss"], *others), *last
        update = self._shared_update or trace(function, *args, hoist_constants=True)
        reads_batch = update.reads_last(len(jax.tree.leaves(batch)))
        if not reads_batch and not optimizers.takes_examples(self.state.opt_state):
            self._shared_update = update
        return gradient, update


def _gradient(task: Task, size: int, member: Any, state: State, key: Any, batch: Any) -> Any:
    task = task.with_strengths(member["strengths"])
    return step.compute_gradient(task, state, key, batch, size)


def _update(task: Task, optimizer: Any, ema: float | None, member: Any, *args: Any) -> State:
    optimizer = optimizer(**member["hyperparams"]) if member["hyperparams"] else optimizer
    state, gradient, key, batch = args
    task = task.with_strengths(member["strengths"])
    return step.apply_gradient(task, optimizer, state, gradient, key, batch, ema)

"""Chooses among an operation's kernels and tiles, and runs the choice.

An operation offers candidates, the expected best first. The first is taken that passes its self-test, a tuned one
going before those that share its tuning key. If the driver then refuses to compile it, "auto" takes the next.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from vkattn.core import self_test, tuning
from vkattn.core.tuning import Choice
from vkattn.errors import PipelineError, UnsupportedError
from vkattn.runtime.device import Device

Plan = TypeVar("Plan")
Problem = TypeVar("Problem", bound=Hashable)

_MOST_REMEMBERED = 1024
_RIVALS_OF_A_FAMILY = 3  # that are timed, from each family but the default one


@dataclass(frozen=True)
class Candidate(Generic[Plan]):
    plan: Plan  # what the operation runs
    key: str  # its tuning key. Candidates that share one are offered together, and timed against each other
    choice: Choice  # what tells it from those
    family: str  # the kernels that one self-test vouches for
    check: Callable[[], bool] | None  # that self-test; None where the kernel and the driver are both trusted
    options: Hashable = None  # what else specializes its pipelines, so that a refusal costs only calls that share it

    @property
    def identity(self) -> Hashable:
        return self.key, tuple(self.choice.items()), self.options


@dataclass(frozen=True, eq=False)
class Chooser(Generic[Problem, Plan]):
    """One for each operation. A `Problem` holds all that its candidates depend on, and `kernel` is the user's."""

    offer: Callable[[Device, Problem, str], Iterator[Candidate[Plan]]]
    why_none: Callable[[Device, Problem, str], str]  # the message for when no candidate is left

    def run(self, device: Device, problem: Problem, kernel: str, launch: Callable[[Plan], None]) -> None:
        """`launch(plan)`, which must write all of its results and none of its inputs.

        A refusal may come after some of its dispatches, and the next plan then overwrites what they wrote.
        """
        remembered = tuning.plans(device)
        chosen = remembered.get((self, problem, kernel))
        if chosen is None:
            chosen = self._first(device, problem, kernel)
            if len(remembered) >= _MOST_REMEMBERED:
                remembered.clear()
            remembered[self, problem, kernel] = chosen
        try:
            launch(chosen.plan)
        except PipelineError as refusal:
            if kernel != "auto" or tuning.is_on_trial(device, chosen.key):
                raise
            if not self._run_another(device, problem, chosen, launch):
                raise
            self_test.warn_of_refusal(device, refusal)

    def rivals(self, device: Device, problem: Problem) -> tuple[str, list[Choice]]:
        """The tuning key that "auto" looks up for `problem`, and the choices worth timing, the default first."""
        trusted = (each for each in self.offer(device, problem, "auto") if _is_trusted(device, each, "auto"))
        for key, sharing in itertools.groupby(trusted, lambda each: each.key):
            choices: list[Choice] = []
            for _, family in itertools.groupby(sharing, lambda each: each.family):
                choices += [each.choice for each in itertools.islice(family, _RIVALS_OF_A_FAMILY if choices else None)]
            return key, choices
        raise UnsupportedError(self.why_none(device, problem, "auto"))

    def _first(self, device: Device, problem: Problem, kernel: str) -> Candidate[Plan]:
        for candidate in self._ranked(device, problem, kernel):
            return replace(candidate, check=None)  # which may hold the device, and so keep it from being freed
        raise UnsupportedError(self.why_none(device, problem, kernel))

    def _ranked(self, device: Device, problem: Problem, kernel: str) -> Iterator[Candidate[Plan]]:
        """A family is tested only when its turn comes. For "auto", what the driver once refused comes last."""
        postponed = []
        for key, sharing in itertools.groupby(self.offer(device, problem, kernel), lambda each: each.key):
            heeds_refusals = kernel == "auto" and not tuning.is_on_trial(device, key)
            for candidate in _tuned_first(sharing, tuning.lookup(device, key)):
                if heeds_refusals and candidate.identity in _refused(device):
                    postponed.append(candidate)
                elif _is_trusted(device, candidate, kernel):
                    yield candidate
        yield from postponed

    def _run_another(
        self, device: Device, problem: Problem, failed: Candidate[Plan], launch: Callable[[Plan], None]
    ) -> bool:
        """Whether one ran. If none does, as when the refused kernel is one that all share, none loses its place."""
        refused = {failed.identity}
        for candidate in self._ranked(device, problem, "auto"):
            if candidate.identity not in refused:
                try:
                    launch(candidate.plan)
                except PipelineError:
                    refused.add(candidate.identity)
                else:
                    _refused(device).update(refused)
                    _refused(device).discard(candidate.identity)
                    tuning.plans(device).clear()  # nor is this call prepared, with its abandoned dispatches
                    return True
        return False


def _refused(device: Device) -> set[Hashable]:
    return device.memo("refused candidates", set)


def _tuned_first(candidates: Iterator[Candidate[Plan]], tuned: Choice | None) -> Iterator[Candidate[Plan]]:
    passed_over = []
    while tuned is not None and (candidate := next(candidates, None)) is not None:
        if candidate.choice == tuned:
            yield candidate
            break
        passed_over.append(candidate)
    yield from passed_over
    yield from candidates


def _is_trusted(device: Device, candidate: Candidate[Plan], kernel: str) -> bool:
    try:
        return candidate.check is None or self_test.passes(device, candidate.family, candidate.check)
    except PipelineError as refusal:
        if kernel != "auto":
            raise
        self_test.warn_of_refusal(device, refusal)
        return False

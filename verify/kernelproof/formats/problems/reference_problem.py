"""What the formats' problems share: the reference is the check, the baseline and, once compiled, the peer."""

import abc
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map

from kernelproof.errors import InputError
from kernelproof.formats.loaders.tolerance import NOT_VARIED, SENSITIVITY, Tolerance
from kernelproof.formats.problems import adapters
from kernelproof.formats.problems.comparison import Leaves, compare, is_finite, leaves_of
from kernelproof.formats.problems.execution import blaming_the_problem, seeded
from kernelproof.formats.problems.values import require_plain
from kernelproof.formats.problems.variations import can_vary, error_over_sensitivity, nudged, varied
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import span, tensors_in
from kernelproof.judge.messages import derive_seed
from kernelproof.judge.protocols.timer import MOST_REDRAWS
from kernelproof.plugin.board import VARIATIONS, Case, Variation, unknown_work
from kernelproof.plugin.problem import Ask, Baseline, Check, Data, Draws, Probe, Rival, Setting, Trial
from kernelproof.records.timings import MOST_CASES


@dataclass(frozen=True)
class Habits:
    """What the reference does in one case, besides returning its answer."""

    written: Any  # nested as the inputs are, with True for each that it changes
    writes: bool
    is_random: bool


@dataclass(frozen=True, kw_only=True)
class CaseTrial(Trial):
    case: Case


def _random_state(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _differs(before: Any, after: Any) -> bool:
    return isinstance(before, torch.Tensor) and not torch.equal(span(before), span(after))


class ReferenceProblem(abc.ABC):
    weights: dict[str, Any] | None = None
    module: ModuleType  # the problem's main file
    reference: adapters.Function

    def __init__(self, setting: Setting) -> None:
        assert setting.origin
        self.setting, self.origin, self.device = setting, setting.origin, setting.device
        self.helpers: Mapping[str, ModuleType] = {}
        self.probes: dict[str, Probe] = {how: functools.partial(self._probe, how) for how in VARIATIONS}
        self.setup: dict[str, Any] = {"format": self.origin.format, "sizes": self.origin.sizes}
        self._habits: dict[str, Habits] = {}

    @abc.abstractmethod
    def inputs(self, case: Case, seed: int) -> list[Any]:
        """The arguments of one call. torch's, NumPy's and Python's generators have been seeded."""

    def tolerance(self, case: Case, dtype: torch.dtype) -> Tolerance:
        raise NotImplementedError

    def call(self, function: adapters.Function, data: Data) -> Any:
        """Calls it in the way that a solution is called."""
        return adapters.call(function, data)

    def buffers(self, case: Case) -> dict[str, Any]:
        """The further entries of `data`, which an implementation may write."""
        return {}

    def writable_inputs(self, habits: Habits) -> Any:
        return habits.written if habits.writes else None

    def answer(self, case: Case, after: Data, output: Any) -> Leaves:
        """What is compared, of all that a call has left."""
        return leaves_of(output)

    def require_fit_output(self, output: Any) -> None:
        """Refuses a reference whose output could not be compared."""
        require_plain(output, "output", self.module.__name__)

    def _reference_on(self, data: Data) -> tuple[Data, Any]:
        """A copy of the data as the reference has left it, and the reference's output."""
        copy = Inputs(data).data
        with blaming_the_problem(self.setting, "its reference"):
            return copy, self.call(self.reference, copy)

    def expected(self, case: Case, data: Data) -> Leaves:
        return self.answer(case, *self._reference_on(data))

    def trial(self, case: Case, data: Data, writable: dict[str, Any]) -> CaseTrial:
        expected = functools.cache(lambda: self.expected(case, data))

        def check(after: Data, output: Any) -> list[Check]:
            return compare(self.answer(case, after, output), expected(), functools.partial(self.tolerance, case))

        return CaseTrial(data, unknown_work(case), check, writable, case=case)

    def _drawn(self, case: Case, seed: int) -> tuple[list[Any], dict[str, Any]]:
        """Draws one call's inputs and buffers."""
        with blaming_the_problem(self.setting, "drawing its inputs"), seeded(seed):
            return self.inputs(case, seed), self.buffers(case)

    def _observed_habits(self, case: Case, seed: int) -> Habits:
        inputs, _ = self._drawn(case, seed)
        require_plain(inputs, "inputs", self.module.__name__, self.helpers)
        state = _random_state(self.device)
        after, output = self._reference_on({"inputs": inputs, "seed": None})
        self.require_fit_output(output)
        is_random = not all(map(torch.equal, state, _random_state(self.device)))
        writes = any(map(_differs, tensors_in(inputs), tensors_in(after["inputs"])))
        if is_random:
            self.setup["seeds_each_call"] = True
        return Habits(tree_map(_differs, inputs, after["inputs"]) if writes else None, writes, is_random)

    def _require_passable(self, case: Case, seed: int) -> None:
        """Otherwise every solution would get the blame. A near-tie may spoil one draw, as it may for any baseline."""
        for redraws in range(MOST_REDRAWS + 1):
            trial = self.draw(case, derive_seed(seed, redraws))
            missed = [check for check in trial.check(*self._reference_on(trial.data)) if not check.holds]
            if not missed:
                return
        raise InputError(
            f'the problem fails its own reference in "{case.name}", so its check is broken'
            f" or the reference's answer changes from call to call: {missed[0]}"
        )

    def habits(self, case: Case) -> Habits:
        """They are observed before the first draw of the case."""
        return self._habits[json.dumps(case.params)]

    def draw(self, case: Case, seed: int) -> Trial:
        if (key := json.dumps(case.params)) not in self._habits:
            self._habits[key] = self._observed_habits(case, seed)
            self._require_passable(case, seed)
        inputs, buffers = self._drawn(case, seed)
        habits, writable = self.habits(case), dict[str, Any].fromkeys(buffers, True)
        if (written := self.writable_inputs(habits)) is not None:
            writable["inputs"] = written
        call_seed = derive_seed(seed, "call") if habits.is_random else None
        return self.trial(case, {"inputs": inputs, "seed": call_seed, **buffers}, writable)

    def _expected_if_legal(self, case: Case, data: Data) -> Leaves | None:
        try:
            expected = self.expected(case, data)
        except InputError:
            return None
        return expected if is_finite(expected) else None

    def _probe(self, how: Variation, drawn: Trial, draws: Draws, ask: Ask) -> list[Check]:
        """A format's tolerance is meant for the inputs as drawn. Varied ones can make any order of summing miss it."""
        assert isinstance(drawn, CaseTrial)
        case, data = drawn.case, drawn.data | {"inputs": varied(drawn.data["inputs"], how)}
        is_varied = any(map(can_vary, tensors_in(drawn.data["inputs"])))
        if not is_varied or (expected := self._expected_if_legal(case, data)) is None:
            return [Check(name=NOT_VARIED, error=0, bound=0)]
        after, output = ask(data)
        checks = self.trial(case, data, {}).check(after, output)
        if all(check.holds for check in checks):
            return checks
        of_nudged = self._expected_if_legal(case, data | {"inputs": nudged(data["inputs"], draws)})
        ratio = error_over_sensitivity(self.answer(case, after, output), expected, of_nudged) if of_nudged else None
        return [Check(name=SENSITIVITY, error=ratio, bound=1)] if ratio is not None and ratio <= 1 else checks

    def baseline(self) -> Rival:
        return Rival(Baseline(name="PyTorch", version=torch.__version__), functools.partial(self.call, self.reference))

    def peer(self) -> Rival:
        # Past these limits it would quietly run the later cases uncompiled.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = MOST_CASES
        compiled = torch.compile(self.reference, dynamic=False)
        # Inductor's own generator would give other random numbers than the reference draws.
        with_torchs_generator = torch.compile(self.reference, dynamic=False, options={"fallback_random": True})

        def call(data: Data) -> Any:
            return self.call(compiled if data["seed"] is None else with_torchs_generator, data)

        return Rival(Baseline(name="torch.compile", version=torch.__version__), call)

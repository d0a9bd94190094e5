"""A Python function as the simulator: `type: python`."""

from typing import ClassVar

from pydantic import ValidationInfo, field_serializer, field_validator

from zoapmc.blackbox.external import ExecutionPolicy, ExternalSimulator, Timeout, Workers
from zoapmc.blackbox.function import Function, UserFunction, load_function
from zoapmc.blackbox.in_process import PythonSimulator
from zoapmc.blackbox.runner import Runner
from zoapmc.blackbox.simulator import Simulator, SimulatorContext, SimulatorSpec
from zoapmc.errors import JobError
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import get_base_directory

__all__ = ["PythonSimulator", "PythonSpec", "load_function"]


class PythonSpec(SimulatorSpec):
    function: str | Function
    """`file.py:name` or `package.module:name`."""
    batched: bool = False
    tensors: bool = False
    """Pass torch tensors on the run's device, not NumPy arrays. `estimator: exact` implies it."""
    scheduler: str | None = None
    workers: Workers | None = None
    """The number of concurrent calls: in child processes, or on the Dask cluster at `scheduler`."""
    timeout: Timeout | None = None
    resumable_keys: ClassVar[frozenset[str]] = frozenset({"scheduler", "workers", "timeout"})

    @field_validator("function")
    @classmethod
    def _resolve_reference(cls, function: str | Function, info: ValidationInfo) -> str | Function:
        if not isinstance(function, str):
            return function
        module, _, name = function.rpartition(":")
        if not module or not name:
            raise ValueError(f"should be file.py:name or package.module:name, not '{function}'")
        return f"{get_base_directory(info) / module}:{name}" if module.endswith(".py") else function

    @field_serializer("function")
    def _get_function_name(self, function: str | Function) -> str:
        return function if isinstance(function, str) else getattr(function, "__qualname__", "<callable>")

    def describe_execution(self) -> list[str]:
        location = f", on the Dask cluster at {self.scheduler}" if self.scheduler else ""
        return [f"the Python function {self._get_function_name(self.function)}{location}"]

    def build(self, context: SimulatorContext) -> Simulator:
        if not (self.scheduler or self.workers or self.timeout):
            return PythonSimulator(
                self._make_user_function(context), self.tensors or context.requires_gradients, context
            )
        if context.requires_gradients:
            raise JobError(
                "Autograd cannot trace a function in another process, and this sampler takes its gradient. "
                "Leave out workers, timeout and scheduler."
            )
        policy = ExecutionPolicy(workers=self.workers, scheduler=self.scheduler, retries=0)
        simulator = ExternalSimulator(policy, context, self._create_runner)
        simulator.is_function, simulator.batched = True, self.batched
        return simulator

    def _create_runner(self, context: SimulatorContext) -> Runner:
        from zoapmc.blackbox.function_runners import ChildRunner, LocalRunner

        device = ("cpu" if self.scheduler else str(context.device)) if self.tensors else None
        if self.scheduler and not self.timeout:
            return LocalRunner(self._make_user_function(context), device)
        return ChildRunner(self._make_user_function(context), device, self.timeout)

    def _make_user_function(self, context: SimulatorContext) -> UserFunction:
        sole_part_name = DEFAULT_PART_NAME if list(context.shapes) in ([], [DEFAULT_PART_NAME]) else None
        return UserFunction(self.function, context.job_directory, context.seed, self.batched, sole_part_name)

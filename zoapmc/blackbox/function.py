"""Loading and calling the user's function. Imports no torch, so that a child process starts quickly."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from zoapmc.blackbox.runner import Failure
from zoapmc.blackbox.seeds import compute_query_seed, seed_generators
from zoapmc.errors import JobError
from zoapmc.spec import format_suggestion

Function = Callable[[Any], Any]
Values = Any
"""A NumPy array or a torch tensor."""


class OutOfMemory(Failure):
    """The call ran out of GPU memory."""


@dataclass(frozen=True)
class UserFunction:
    """A picklable reference to the user's function. Each process that receives it loads the function."""

    source: str | Function
    job_directory: Path
    job_seed: int
    batched: bool
    sole_part_name: str | None
    """The name of the unknown's only part, if the function takes an array instead of a dict."""

    @cached_property
    def function(self) -> Callable[..., Any]:
        if not isinstance(self.source, str):
            return self.source
        # Seeded, so that every process draws the same random numbers on import.
        seed_generators(compute_query_seed(self.job_seed, -1))
        return load_function(self.source, self.job_directory)

    @cached_property
    def _takes_seed(self) -> bool:
        """True if the function has a `seed` parameter with no default. A default is left to the user."""
        with suppress(ValueError, TypeError, KeyError):
            return inspect.signature(self.function).parameters["seed"].default is inspect.Parameter.empty
        return False

    def call(self, inputs: dict[str, Values], rows: slice, start_index: int) -> Values | Failure:
        """Return the output for `rows` of `inputs`, a batch whose first query has the index `start_index`.

        `rows` selects one row, unless the function is `batched`.
        """
        function, index = self.function, rows if self.batched else rows.start
        arguments = {name: _copy_values(values[index]) for name, values in inputs.items()}
        seed = compute_query_seed(self.job_seed, start_index + rows.start)
        seed_generators(seed)
        keywords: dict[str, Any] = {}
        if self._takes_seed:
            seeds = [
                compute_query_seed(self.job_seed, start_index + row) for row in range(rows.start, rows.stop)
            ]
            keywords["seed"] = np.array(seeds) if self.batched else seed
        try:
            return_value = function(
                arguments[self.sole_part_name] if self.sole_part_name else arguments, **keywords
            )
        except (Exception, SystemExit) as error:
            failure_type = OutOfMemory if type(error).__name__ == "OutOfMemoryError" else Failure
            return failure_type(f"The function raised {_describe_error(error)}.")
        output = _to_values(return_value)
        if output is None:
            return Failure(
                f"The function should return an array of numbers, not {return_value!r:.80}.",
                is_malformed=True,
            )
        if self.batched and output.shape[:1] != (count := rows.stop - rows.start,):
            return Failure(
                f"With batched: true, the function should return one output for each of its {count} inputs, "
                f"but it returned the shape {tuple(output.shape)}.",
                is_malformed=True,
            )
        return output


def _copy_values(values: Values) -> Values:
    """Return a copy of `values`: the function may modify its input, and may reuse its output buffer."""
    return values.copy() if isinstance(values, np.ndarray | np.generic) else values.clone()


def _to_values(return_value: Any) -> Values | None:
    """Return a floating-point or complex copy of `return_value`, or None if it is not numeric."""
    if type(return_value) is np.ndarray and return_value.dtype == np.float64:
        return return_value.copy()
    if (torch := sys.modules.get("torch")) and isinstance(return_value, torch.Tensor):
        return (
            return_value.clone()
            if return_value.is_floating_point() or return_value.is_complex()
            else return_value.double()
        )
    with suppress(ValueError, TypeError):
        if isinstance(return_value, np.ma.MaskedArray):
            return_value = np.where(return_value.mask, np.nan, return_value.data)
        if (array := np.asarray(return_value)).dtype.kind in "biufc":
            return np.array(array, np.complex128 if array.dtype.kind == "c" else np.float64, order="C")
    return None


def to_numpy(values: Values) -> np.ndarray:
    if isinstance(values, np.ndarray | np.generic):
        return np.asarray(values)
    array: np.ndarray = (values.float() if values.itemsize < 4 else values).numpy(force=True)
    return array


def load_function(reference: str, job_directory: Path) -> Function:
    """Import and return the function that `reference` names.

    Its file's directory, or else `job_directory`, is prepended to `sys.path`, as for a script.
    """
    source, _, name = reference.rpartition(":")
    path = Path(source) if source.endswith(".py") else None
    if path and not path.is_file():
        raise JobError(f"The function's file {path} does not exist")
    _prepend_to_sys_path(path.parent if path else job_directory)
    try:
        module = _execute_file(path) if path else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise JobError(f"Importing {source} failed: {_describe_error(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise JobError(f"{source} has no function '{name}'; {format_suggestion(name, names)}")
    return function  # type: ignore[no-any-return]


def _execute_file(path: Path) -> ModuleType:
    """Run the Python file at `path` as a module, under the name that `import` would give it.

    Pickles and numba's cache record that name. It is prefixed only if another module already has it.
    """
    name = path.stem
    if name in sys.modules and _get_module_path(sys.modules[name]).resolve() != path.resolve():
        name = f"zoapmc_user_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _get_module_path(module: object) -> Path:
    """Return the file of `module`, without triggering the `__getattr__` of a lazily loaded one."""
    return Path(str(getattr(module, "__dict__", {}).get("__file__")))


_added_directories: list[Path] = []


def _prepend_to_sys_path(directory: Path) -> None:
    """Prepend `directory` to `sys.path`, and unload the modules of directories added earlier.

    Two jobs' directories may contain modules of the same name, and the second job would import the first's.
    """
    for previous_directory in set(_added_directories) - {directory}:
        _added_directories.remove(previous_directory)
        sys.path[:] = [entry for entry in sys.path if entry != str(previous_directory)]
        for name, module in list(sys.modules.items()):
            path, top_level_name = _get_module_path(module), name.partition(".")[0]
            if path.is_relative_to(previous_directory / top_level_name) or (
                path.parent == previous_directory and path.name.startswith(f"{top_level_name}.")
            ):
                del sys.modules[name]
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
        _added_directories.append(directory)


def _describe_error(error: BaseException) -> str:
    """Return the type and message of `error`, and the line of the user's code that caused it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if "importlib" not in frame.filename]
    user_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    location = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
    return f"{type(error).__name__}: {error}{location}"

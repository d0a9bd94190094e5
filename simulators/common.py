"""Validation shared by the built-in simulators, each of which takes one 2-D field."""

from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import JobError
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import Shape


def get_image_shape(context: SimulatorContext, name: str, allow_complex: bool = False) -> Shape | None:
    """Return the job's `unknown.shape`, or None. Raise JobError unless the simulator `name` supports it."""
    if context.complex_parts and not allow_complex:
        raise JobError(f"The {name} simulator takes a real field, so the unknown cannot be complex")
    if not context.shapes:
        return None
    if list(context.shapes) != [DEFAULT_PART_NAME]:
        raise JobError(f"The {name} simulator takes one 2-D field, so the unknown cannot have parts")
    shape = context.shapes[DEFAULT_PART_NAME]
    if len(shape) != 2:
        raise JobError(f"The {name} simulator takes a 2-D field, but unknown.shape is {list(shape)}")
    return shape

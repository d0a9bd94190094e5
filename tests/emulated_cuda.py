"""An emulated CUDA device, which finds the operations that a real one would reject.

Each tensor is tagged with a device, and all arithmetic runs on the CPU. So this detects misplaced tensors,
and says nothing about speed or rounding. `patch_torch` is irreversible: call it only in a worker process.
"""

import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
CROSS_DEVICE_FUNCTIONS = {
    *("copy_", "to", "type_as", "expand_as", "view_as", "reshape_as", "new_tensor", "tensor_split"),
    *("__set__", "_has_compatible_shallow_copy_type", "as_tensor", "tensor"),
}
"""These accept tensors of different devices. By default, the result is on the device of the first."""
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put_", "index_put"}
"""A CUDA tensor may be indexed by a CPU tensor."""
LIBRARY_DIRECTORY = str(Path(torch.__file__).parent)


class EmulatedGenerator(torch.Generator):
    """A CPU generator that reports the device that it was created for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.tag = torch.device(device).type

    @property
    def device(self):
        return CUDA if self.tag == "cuda" else torch.device("cpu")


def get_tag(tensor):
    """Return "cuda", "cpu", or None for a tensor created outside the emulation, such as by autograd."""
    return tensor.__dict__.get("emulated_device")


def is_device(value):
    is_name = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return is_name or isinstance(value, torch.device)


def list_tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def find_call_site():
    """Return the file and line of the innermost frame outside torch and this module."""
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith((LIBRARY_DIRECTORY, __file__)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def redirect_to_cpu(name, args, kwargs, tags):
    """Return the device type that the call requests, or None, and its arguments with the CPU in its place."""
    if is_device(kwargs.get("device")) and torch.device(kwargs["device"]).type != "meta":
        return torch.device(kwargs["device"]).type, args, kwargs | {"device": "cpu"}
    if name == "to" and len(args) > 1 and is_device(args[1]):
        return torch.device(args[1]).type, (args[0], "cpu", *args[2:]), kwargs
    if name in ("to", "type_as") and len(tags) > 1:
        return tags[1], args, kwargs
    if name == "cpu":
        return "cpu", args, kwargs
    return tags[0] if name in CROSS_DEVICE_FUNCTIONS and tags else None, args, kwargs


def iter_cuda_errors(name, tensors, tags, kwargs):
    """Yield the reasons for which CUDA would reject this call, which has a CUDA tensor among `tensors`."""
    has_cpu_array = any(tag == "cpu" and tensor.ndim for tag, tensor in zip(tags, tensors, strict=True))
    may_mix = name in CROSS_DEVICE_FUNCTIONS or (name in INDEXING_FUNCTIONS and tags[0] == "cuda")
    if has_cpu_array and not may_mix:
        yield "mixes devices"
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        yield "converts a CUDA tensor"
    if name in ("matmul", "__matmul__", "mm") and not (
        tensors[0].is_floating_point() or tensors[0].is_complex()
    ):
        yield "has integer operands"
    if name == "linalg_lstsq" and kwargs.get("driver") not in (None, "gels"):
        yield "has a CPU-only driver"


class EmulatedCuda(TorchFunctionMode):
    """Inside this context, `violations` counts the rejected operations by description and call site."""

    def __init__(self):
        super().__init__()
        self.violations = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            return self.get_device_attribute(function, args[0])
        tensors = list_tensors((args, kwargs))
        tags = [get_tag(tensor) for tensor in tensors]
        requested_tag, args, kwargs = redirect_to_cpu(name, args, kwargs, tags)
        result_tag = requested_tag or ("cuda" if "cuda" in tags else None if None in tags else "cpu")
        errors = list(iter_cuda_errors(name, tensors, tags, kwargs)) if "cuda" in tags else []
        generator = kwargs.get("generator")
        if isinstance(generator, EmulatedGenerator) and result_tag not in (None, generator.tag):
            errors.append("has a generator of another device")
        for error in errors:
            self.violations[f"{name} {error} at {find_call_site()}"] += 1

        result = function(*args, **kwargs)
        if name == "__set__" and function.__self__.__name__ == "data":  # as in `Module.to`
            args[0].emulated_device = tags[1]
        if tensors and result is tensors[0] and requested_tag not in (None, tags[0]):
            result = result.clone()  # a transfer between devices copies
        for output in list_tensors(result):
            if not any(output is tensor for tensor in tensors):
                output.emulated_device = result_tag
        return result

    @staticmethod
    def get_device_attribute(getter, tensor):
        """Return `tensor.device` or `tensor.is_cuda`. The untagged wrappers of `vmap` count as CUDA."""
        tag = get_tag(tensor)
        if tag == "cuda" or (tag is None and torch._C._functorch.is_batchedtensor(tensor)):
            return CUDA if getter.__self__.__name__ == "device" else True
        return getter(tensor)


def patch_torch():
    """Make this process's torch report one CUDA device, and tag what `EmulatedCuda` cannot intercept."""
    import diffusers.models  # noqa: F401  (it inspects the real devices on import)

    from_numpy = torch.from_numpy

    def create_tagged_tensor(array):
        tensor = from_numpy(array)
        tensor.emulated_device = "cpu"
        return tensor

    torch.from_numpy, torch.Generator = create_tagged_tensor, EmulatedGenerator
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_bf16_supported = lambda **_: False
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(total_memory=16 << 30)

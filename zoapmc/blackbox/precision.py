"""Full precision on the GPU while a simulator runs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32 in cuDNN, which rounds convolutions to about 3 digits and so hides a probe's effect."""
    with ExitStack() as stack:
        # torch raises on this flag if the precision has been set through its newer API.
        with suppress(RuntimeError):
            if (torch := sys.modules.get("torch")) and torch.backends.cudnn.allow_tf32:
                torch.backends.cudnn.allow_tf32 = False
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        yield

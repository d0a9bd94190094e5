"""Running the command line in new processes, forked from a server that has preloaded the libraries."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "scipy.stats", "h5py", "pydantic", "rich.progress", "matplotlib.figure"]
)
PROGRAM = """
import signal, sys, types
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
assert "zoapmc" not in sys.modules
sys.modules["zoapmc.report.page"] = types.SimpleNamespace(write_report=lambda result, directory: [])
import zoapmc.commands, zoapmc.runs.loop
zoapmc.runs.loop.CHECKPOINT_SECONDS = zoapmc.runs.loop.FIRST_CHECKPOINT_SECONDS = checkpoint_seconds
zoapmc.commands.main(arguments)
"""


def start_process(job, output, checkpoint_seconds=15.0):
    command = "solve" if "simulator" in job.read_text() else "sample"
    arguments = [command, str(job), "-o", str(output), "--device", "cpu", "--resume"]
    namespace = {"arguments": arguments, "checkpoint_seconds": checkpoint_seconds}
    process = CONTEXT.Process(target=exec, args=(PROGRAM, namespace))
    process.start()
    return process


def run_to_completion(job, output):
    process = start_process(job, output)
    process.join()
    assert process.exitcode == 0


def count_calls(directory):
    """Return the number of simulator calls. The test simulators append a byte to a file per call."""
    return (directory / "runs").stat().st_size if (directory / "runs").exists() else 0

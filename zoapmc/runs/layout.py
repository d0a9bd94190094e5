"""The paths in an output directory, relative to it."""

MODEL_FILE = "model.safetensors"
RESULT_FILES = ("result.h5", "summary.json", "parameters.csv", "forecasts.csv", MODEL_FILE)
REPORT_FILES = ("report.html", "overview.png")
OUTPUT_FILES = (*RESULT_FILES, *REPORT_FILES)
"""A user's file with one of these names stops a run before its first query."""
WORK_DIRECTORY = "run"
MARKER_FILE = f"{WORK_DIRECTORY}/.zoapmc"
"""Shows that zoapmc created the work directory."""
CHECKPOINT_FILE = f"{WORK_DIRECTORY}/checkpoint.safetensors"
PREVIEW_DIRECTORY = f"{WORK_DIRECTORY}/preview"
STAGING_DIRECTORY = f"{WORK_DIRECTORY}/.zoapmc-result"

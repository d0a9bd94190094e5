"""Running a job: problem assembly, the run loop, the output directory and the verdict."""

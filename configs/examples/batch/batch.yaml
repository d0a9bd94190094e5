# Four weekly surveys through one instrument. The first job learns its model; the rest check it and reuse it.
defaults:
  job: job.yaml                     # every other key overrides this job's own
jobs:
  - measurement.file: times/*.csv   # a job for each file
    truth: truth/{stem}.npy         # {stem} is that file's name without its extension
  - name: cautious
    sweep:                          # a job for each value, or for each combination of several keys' values
      measurement.noise_std: [0.03, 0.05]

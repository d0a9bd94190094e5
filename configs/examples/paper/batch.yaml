# One scan by the paper's method and by the default. The table compares their queries and PSNR.
defaults:
  job: job.yaml
jobs:
  - name: default
    sampler: null       # removes the job's own section
  - name: paper

# A basin's depth profile from 25 gravity readings, through a worker process that stays alive.
unknown:
  shape: [48]           # metres, in columns 100 m wide
  transform: log
simulator:
  type: worker
  command: ["{python}", "{job_dir}/serve.py"]   # or ["{job_dir}/serve"], once serve.c is built
  timeout: 60
measurement:
  file: gravity.txt     # mGal
  noise_std: 0.05
prior:                  # of the logarithm: a median of 300 m
  type: gaussian-field
  mean: 5.7
  std: 0.5
  correlation_length: 10
sampler:
  max_queries: 3000
truth: depth.txt        # for scoring only. The readings were simulated from it
seed: 0

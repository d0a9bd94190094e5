# Aristoff and Bangerth's benchmark: a membrane's 64 stiffnesses from its deflection, through a worker.
unknown:
  shape: [8, 8]         # the logarithm of the stiffness
simulator:
  type: worker
  command: ["{python}", "{job_dir}/serve.py"]
  timeout: 60
measurement:
  file: deflection.txt  # the published data: see NOTICE
  noise_std: 0.05       # as the benchmark states. The data hold no noise, so χ² ends well below 1
prior:                  # its density exp(-ln²a / 8) of the stiffness a is this one of ln a
  type: normal
  mean: 4
  std: 2
sampler:
  samples: 256
  max_queries: 10000
seed: 0

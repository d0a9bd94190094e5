# The past of a turbulent flow: vorticity at time 0 from a quarter of its values at time 1.
unknown:
  shape: [64, 64]
simulator:
  type: navier-stokes
  reynolds: 200
  time: 1.0
  stride: 2               # every second point along each axis is observed
measurement:
  file: observed.npy
  noise_std: 0.1          # the field's standard deviation is about 4.4
prior:
  type: diffusers
  model: vorticity
sampler:
  samples: 8
  max_queries: 10000
truth: truth.npy          # for scoring only
seed: 0

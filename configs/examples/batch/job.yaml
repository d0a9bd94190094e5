# Crosshole tomography. Its batch.yaml runs four surveys through one instrument: zoapmc batch example:batch
unknown:
  shape: [24, 24]       # slowness, in ms/m
simulator:
  type: python
  function: model.py:travel_times
  batched: true
measurement:
  file: times/week1.csv # a row for each source, a column for each receiver; simulated from the truth
  noise_std: 0.02
prior:
  type: gaussian-field
  mean: 0.5
  std: 0.05
  correlation_length: [4, 10]
sampler:
  samples: 64
truth: truth/week1.npy  # for scoring only

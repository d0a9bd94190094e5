# A real brain slice from a quarter of its k-space (64 × 64, radial lines, 40 dB).
unknown:
  shape: [64, 64]
  range: [0, 1]
simulator:
  type: mri             # the mask is read from the data: zeros were not sampled
measurement:
  file: kspace.npy      # centred, complex
  noise_std: 0.01       # of the real and of the imaginary part
prior:
  type: diffusers
  model: brain
sampler:
  samples: 8
truth: truth.npy        # for scoring only. From the Colin27 head: see NOTICE
seed: 0

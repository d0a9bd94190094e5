# The paper's own method (page, p 0.2) on the mri example. Beside the default: zoapmc batch example:paper
unknown:
  shape: [64, 64]
  range: [0, 1]
simulator:
  type: mri
measurement:
  file: kspace.npy
  noise_std: 0.01
prior:
  type: diffusers
  model: brain
sampler:                # the MRI settings of Sahin, Sharif and Hashemi (arXiv 2605.30573)
  estimator: page
  p: 0.2
  batch: 2500           # b and b′ are a quarter of theirs, since their images are 256 × 256
  small_batch: 250
  probe_size: 1e-4      # μ
  step_size: 5e-6       # γ
  alpha: 1e4            # α₀
  sigma_max: 348        # σ₀
  decay: 0.99           # ρ
  sigma_min: 0.01
  steps: 2000
  samples: 2            # each takes 1.8 million queries, and some minutes
truth: truth.npy        # for scoring only. From the Colin27 head: see NOTICE

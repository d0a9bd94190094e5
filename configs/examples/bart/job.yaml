# A brain slice (64 × 64) from Poisson-disc k-space samples. Runs BART (bart) as the scanner.
unknown:
  shape: [64, 64]
  range: [0, 1]
simulator:
  type: command
  command:                # run in turn, in a private folder. BART names its files without extensions
    - [bart, fft, -u, 3, image, full]
    - [bart, fmac, full, mask, sampled]
  template: scanner       # holds mask.cfl and mask.hdr
  input: image.cfl
  output: sampled.cfl
  workers: 2
  timeout: 60
measurement:
  file: kspace.cfl
  mask: scanner/mask.cfl  # the zeros between samples are not data
  noise_std: 0.01         # of the real and of the imaginary part
prior:
  type: diffusers
  model: brain
sampler:
  samples: 8
  max_queries: 5000
truth: truth.npy          # for scoring only. From the Colin27 head: see NOTICE
seed: 0

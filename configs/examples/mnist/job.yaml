# Handwritten digits that a classifier calls odd, sampled in the latent space of a VQ-VAE.
unknown:
  shape: [28, 28]
simulator:
  type: python
  function: classifier.py:odd     # or even, seven
  batched: true
measurement:
  likelihood: misfit              # the function returns minus the log-likelihood
prior:
  type: vq
  model: mnist
sampler:
  type: discrete-diffusion
  max_queries: 100000

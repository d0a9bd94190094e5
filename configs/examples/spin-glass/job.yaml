# Your own log-density over categories: a 20-spin glass with random fields.
# Run with: zoapmc sample example:spin-glass -o glass
unknown:
  shape: [20]
  categories: 2
target:
  type: python
  function: model.py:log_density
  batched: true
sampler:
  type: discrete-diffusion

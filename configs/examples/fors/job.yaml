# A log-concave density by FORS, with gradients from autograd: a logistic regression's coefficients.
# Run with: zoapmc sample example:fors -o regression
unknown:
  shape: [5]
target:
  type: python
  function: model.py:log_density   # written in torch
  batched: true
sampler:
  type: fors
  samples: 500

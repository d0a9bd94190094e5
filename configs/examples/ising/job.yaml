# The 16×16 Ising model in its ordered phase, sampled by a discrete diffusion network.
# Run with: zoapmc sample example:ising -o ising
unknown:
  shape: [16, 16]
  categories: 2
target:
  type: ising            # or potts (any number of categories), gmm40 or manywell (8 bits an axis)
  beta: 0.6
sampler:
  type: discrete-diffusion
  samples: 4096

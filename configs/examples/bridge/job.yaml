# A Schrödinger bridge from examples of a 10-mode mixture to the density of a 40-mode one.
# Run with: zoapmc sample example:bridge -o bridge
unknown:
  shape: [16]            # two axes of 8 Gray-coded bits
  categories: 2
target:
  type: gmm40
sampler:
  type: discrete-bridge
  source: source.npy     # 2,048 draws of {type: gmm40, modes: 10, seed: 1}
  samples: 8192          # sample i starts from example i, round and round

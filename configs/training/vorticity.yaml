# The bundled `vorticity` prior. From the root of a checkout:
#   mkdir -p build/stacks
#   python -m zoapmc_simulators.navier_stokes.fields build/stacks/flows128.npy --count 8000 --size 128 --seed 1
#   python -m zoapmc_simulators.navier_stokes.fields build/stacks/flows64.npy --count 16000 --size 64 --seed 2
#   zoapmc prior train configs/training/vorticity.yaml -o build/vorticity
description: Vorticity of periodic Kolmogorov flow at Re 200
data:
  - {fields: ../../build/stacks/flows128.npy, sizes: [128, 64, 128, 128]}
  - {fields: ../../build/stacks/flows64.npy}
range: [-10, 10]  # a little over two standard deviations; values beyond it are not clipped
periodic: true
augment:
  roll: [128, 4]  # the forcing, cos 4y, allows any shift in x and quarter periods in y
  gain: [0.85, 1.15]
widths: [32, 48, 64, 112]
typical_noise: 0.25
learning_rate: 2e-3
minutes: 4
card: |
  ## Data

  Smooth random fields evolved for 5 time units by zoapmc's own solver, with forcing -4 cos 4y at Re 200, and
  indexed [x, y]. The 64² fields are flows solved on that grid, and 128² flows resized to it.

  ## Limits

  It knows one forcing, one Reynolds number and one amplitude (a standard deviation near 4.4).

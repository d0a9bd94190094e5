# The bundled `brain` prior. From the root of a checkout:
#   python configs/training/brain_stack.py slices.h5 build/stacks/brain.h5
#   zoapmc prior train configs/training/brain.yaml -o build/brain
description: Brain MRI magnitudes, with or without the skull
data:
  fields: {file: ../../build/stacks/brain.h5, key: fields}
  weights: {file: ../../build/stacks/brain.h5, key: weights}
  validation: {file: ../../build/stacks/brain.h5, key: validation}
  # Whole slices at every size: the normalisation layers see the empty background too.
  sizes: [64, 256, 128, 96, 256, 64, 128, 184]
range: [0, 1]
augment:
  mirror: true
  turn: 0.4
  shift: 0.06
  rotation: 25
  zoom: [0.85, 1.4]
  elastic: 0.008
  gain: [0.5, 1.3]
  gamma: [0.7, 1.4]
  bias: 0.15
  noise: 0.04
widths: [32, 48, 64, 128]
typical_noise: 0.12
learning_rate: 1.5e-3
minutes: 7.5
card: |
  ## Data

  Axial T1, T2 and FLAIR slices of 256² cells of 0.94 mm, resized to sides from 64 to 256. Whole heads make up
  40% of the draws, and the rest are skull-stripped. Three people were held out for validation, and the test
  subjects were not used at all.

  | Source | Licence |
  |---|---|
  | OpenNeuro ds002748 (Bezmaternykh et al. 2021), skull-stripped | CC0 |
  | Ljubljana MS database (Lesjak et al. 2016), cropped, resampled and rescaled | CC-BY |
  | studyforrest (Hanke et al. 2014) | PDDL |

  ## Limits

  For research, not for diagnosis: where the data say little, the prior supplies plausible anatomy and can
  leave out a lesion. The whole heads are those of six people. It has seen turned, warped, shaded and noisy axial
  slices, but no sagittal or coronal ones and no other part of the body.

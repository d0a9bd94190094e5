# A black hole from closure quantities: a synthetic ring, seen by the seven EHT stations of 2017.
# The stations' gains are 10% off and their phases random, so only closure quantities can be fitted.
simulator:
  type: blackhole
  field_of_view_uas: 128
  flux_jy: 0.6
  noise_floor: 0.01       # real data need the default, 0.03
  closures: false         # true puts the closures inside the box, which makes it nonlinear
measurement:
  file: observation.csv   # or a .uvfits file, or a list of two bands
prior:
  type: diffusers
  model: blackhole
sampler:
  samples: 8
truth: truth.npy          # for scoring only. Jy per pixel, north in row 0, east in column 0
seed: 0

# An aquifer's conductivity (32 × 32) and recharge from the heads in 25 wells. Runs MODFLOW 6 (mf6).
unknown:
  parts:
    conductivity:       # m/day. The prior describes its natural logarithm: a median of 10 m/day
      shape: [32, 32]
      transform: log
      prior: {type: gaussian-field, mean: 2.3, std: 1.0, correlation_length: 8}
    recharge:           # m/day
      bounds: [0, .inf]
      prior: {type: normal, mean: 3e-4, std: 1e-4}
simulator:
  type: command
  command: [mf6]                            # found on PATH; it reads mfsim.nam
  template: model                           # copied into each run's folder
  inputs: {conductivity.txt: conductivity}  # aquifer.npf reads this file
  render: [aquifer.rcha]                    # holds {{recharge}}
  output:
    file: heads.csv                         # MODFLOW's observations: a row for each stress period
    columns: [W01, W02, W03, W04, W05, W06, W07, W08, W09, W10, W11, W12, W13,
              W14, W15, W16, W17, W18, W19, W20, W21, W22, W23, W24, W25]
  workers: 2
  timeout: 60
measurement:
  file: heads.csv       # metres. A blank cell is a well that was not read
  noise_std: 0.02
sampler:
  max_queries: 3000
truth:                  # for scoring only. The heads were simulated from these
  conductivity: conductivity.npy
  recharge: 3.8e-4
seed: 0

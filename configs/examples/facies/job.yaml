# A map of sand and shale from a blurred, noisy image of its impedance, through an external program.
unknown:
  shape: [16, 16]
  categories: 2          # 0 is shale, 1 is sand
simulator:
  type: command
  command: ["{python}", "-I", "-S", "{job_dir}/blur.py", "{input}", "{output}"]
  input: facies.txt
  output: impedance.txt
  workers: 2
  timeout: 60
measurement:
  file: impedance.txt
  noise_std: 0.15
prior:
  type: potts
  coupling: [0.5, 1.1]   # down and across: beds are wider than they are thick
sampler:
  type: discrete-diffusion
  max_queries: 2000
truth: truth.txt         # for scoring only. It is a draw of the prior, and the data were simulated from it

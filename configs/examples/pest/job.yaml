# A PEST model as it stands: a strip of aquifer between two rivers, with a planned well's drawdown as forecast.
# Run with: zoapmc solve example:pest -o aquifer
simulator:
  type: pest
  control: aquifer.pst   # the unknowns, their prior, the data and the command all come from it
  workers: 2
sampler:
  max_queries: 400

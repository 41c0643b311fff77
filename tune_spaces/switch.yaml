# The default recipe's trade-off: securet2i sweep switch forbid=F permit=P --out sweep
base: cifar
trials: 16
search:
  lambda_forbid: {loguniform: [0.05, 5]}
  lambda_permit: {loguniform: [0.05, 5]}
  switch.learning_rate: {loguniform: [0.01, 0.09]}

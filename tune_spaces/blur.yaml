# As `switch`, and the vague target too. `size` is a kernel's side, or the side to resize to.
base: cifar
trials: 24
search:
  lambda_forbid: {loguniform: [0.05, 5]}
  lambda_permit: {loguniform: [0.05, 5]}
  switch.learning_rate: {loguniform: [0.01, 0.09]}
  vague.kind: {choice: [resize, gaussian, box, motion]}
  vague.size: {choice: [3, 5, 15]}

# The paper's recipe. Each full trial is a whole run of it, so use a GPU.
base: cifar
config: {recipe: paper}
trials: 24
search:
  lambda_forbid: {uniform: [0.1, 0.9]}
  lambda_permit: {uniform: [0.1, 0.9]}
  paper.learning_rate: {loguniform: [1e-6, 3e-5]}
  vague.kind: {choice: [resize, gaussian, box, motion]}
  vague.size: {choice: [3, 5, 15]}

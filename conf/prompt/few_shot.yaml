# For base models: worked examples, taken out of the training data, and then the problem.
style: few_shot
shots: 2

# This style suits base models. Worked examples, which are taken out of the training data, come before the problem.
style: few_shot
shots: 2

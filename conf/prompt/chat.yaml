# The prompt uses the model's own chat template. `system: null` adds no system turn.
system: 'Please reason step by step, and put your final answer within \boxed{}.'

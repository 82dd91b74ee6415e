# The set stores about 17,000 problems 100 times each. Their own prompt asks for a last line of "Answer: ...".
name: BytedTsinghua-SIA/DAPO-Math-17k
unique: true
skip_invalid: true

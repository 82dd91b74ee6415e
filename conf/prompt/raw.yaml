# The problem text is the whole prompt.
style: raw

# The class, then its arguments, which become keys: method.ratio_cap=5
_target_: rloo.RLOO
ratio_cap: 2.0

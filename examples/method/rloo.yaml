# `_target_` names the class. Its arguments follow, and you can override each one, as in method.ratio_cap=5.
_target_: rloo.RLOO
ratio_cap: 2.0

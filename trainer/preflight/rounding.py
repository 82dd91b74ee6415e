from trainer.preflight.update import ROUNDING as NAME  # noqa: F401
from trainer.preflight.update import check_rounding  # noqa: F401

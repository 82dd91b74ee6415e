from trainer.preflight.update import DESCENT as NAME  # noqa: F401
from trainer.preflight.update import check_descent  # noqa: F401

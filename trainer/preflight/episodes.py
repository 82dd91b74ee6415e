from trainer.preflight.data import check_episodes  # noqa: F401

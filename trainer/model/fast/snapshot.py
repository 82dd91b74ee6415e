from trainer.model.fast.change import Snapshot  # noqa: F401

from trainer.model.templates import ASKED, END_OF_MESSAGE, REASONING_KEYS, REPLY, called, turn_ends  # noqa: F401

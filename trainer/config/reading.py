"""The reasons for a key to be unread that several sections share."""

from trainer.config.facts import BY_COMMAND, only, when

NO_TRAINING = only("train", "sft", "diagnose")
NO_ROLLOUTS = only("train", "diagnose")
NO_STEPS = only("train", "sft")
NOT_IN_DIAGNOSIS = only("train", "evaluate", "sft")
NOT_IN_SFT = only("train", "evaluate", "diagnose")
NO_SAMPLING = when(
    lambda config: config.command == "sft" and not config.evaluates,
    "command=sft samples only to measure Pass@k; name a set with eval= or eval.path, or set sft.evaluate=true",
)
NO_EVAL_SET = when(lambda config: config.command == "train" and not config.evaluates, "no eval set is named")
NO_MODEL = when(lambda config: config.checkpoint.models == "none", "no model is written")
REPLAYED = when(
    lambda config: config.command == "diagnose" and config.diagnose.batch,
    "diagnose.batch was sampled and graded already",
)
NOT_ADAMW = when(lambda config: config.optim.name == "dimuon", "optim=dimuon uses no AdamW")
# An evaluation makes micro-batches only to measure the KL to a teacher.
NO_MICRO_BATCHES = when(lambda config: config.command == "evaluate" and not config.teacher.name, BY_COMMAND)

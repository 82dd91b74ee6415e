"""Settle what an evaluation runs on when a server samples for it. No model is fetched, and no weights load."""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

from trainer.collect.served import ServedSampler, describe_served
from trainer.config import Config
from trainer.model.build import ModelPlan
from trainer.model.templates import PromptRules
from trainer.objects import Objects
from trainer.runs.folder import begun_record
from trainer.runtime import Runtime, versions
from trainer.system.ranks import Ranks
from trainer.system.server import Server
from trainer.system.stopping import Stopper
from trainer.system.user_code import UserCode

log = logging.getLogger(__name__)

ABSENT = cast(Any, None)  # The server chooses the hardware and the sampler, so nothing here plans them.


@dataclass
class ServedRuntime(Runtime):
    served: str = field(init=False)  # This is the server's own name for the model, and guards a resume.

    def connect(self) -> ServedSampler:
        """Reach the server, unless the evaluation has finished. The caller closes `resources`."""
        config, ranks, folder = self.config, self.ranks, Path(str(self.config.output_dir))
        server = Server(config.endpoint, "endpoint", config.model.name, ranks.size)
        sampler = ServedSampler(server, config, self.model.info.tokenizer)
        if finished := ranks.on_main(lambda: (folder / "results.json").exists() and begun_record(folder)):
            self.served = cast(dict, finished)["run"]["weights"][-1]
            return sampler
        self.resources.enter_context(server)
        self.served = ranks.on_main(sampler.served_model)
        if config.model.name not in self.served:  # Some servers answer with their one model, whatever is asked for.
            log.warning("model.name is %s, but the server says that %s answers", config.model.name, self.served)
        return sampler

    def describe(self) -> dict[str, Any]:
        return {
            "method": "evaluate",
            "versions": versions("openai"),
            "hardware": {"device": "endpoint", "precision": "served", "ranks": self.ranks.size},
            "tokenizer": "served",
            "model": self.config.model.name,
            "weights": [f"{self.config.model.name} at endpoint.url", self.served],
            "sampler": "endpoint",
            "prompts": asdict(PromptRules()),
        }


def plan_served(config: Config, objects: Objects) -> ServedRuntime:
    ranks, stopper = Ranks(config.hardware), Stopper(config.train)
    config.output_dir = ranks.gather(config.output_dir)[0]  # A fresh folder is named by the clock of rank 0.
    model = ModelPlan(config.model, config.adapter, describe_served(), ABSENT, False, ranks)
    return ServedRuntime(config, objects, ranks, model, ABSENT, None, None, stopper, UserCode(ranks, stopper.watchdog))

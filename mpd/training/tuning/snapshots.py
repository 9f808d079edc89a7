"""A training run's state on disk, from which the same command resumes."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from mpd.errors import MPDError
from mpd.files import staged


@dataclass
class Progress:
    """The step, the weights, the optimiser's state, and the best weights so far."""

    path: Path
    key: str  # a hash of the rows and settings
    step: int = 0
    best_step: int = 0
    best_metrics: list[float] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    def keep_if_best(self, metrics: list[float], parameters: dict[str, Tensor]) -> None:
        if metrics > self.best_metrics:
            self.best_step, self.best_metrics = self.step, metrics
            self.best.clear()  # before the copy is made, so that two are never held
            self.best |= {name: values.detach().to("cpu", copy=True) for name, values in parameters.items()}

    def save(self, parameters: dict[str, Tensor], optimiser: torch.optim.Optimizer) -> None:
        tensors = {f"best/{name}": values for name, values in self.best.items()}
        for name, values in parameters.items():
            tensors[f"now/{name}"] = values.detach()
            tensors |= {f"{part}/{name}": moment for part, moment in optimiser.state[values].items()}
        metadata = {"key": self.key, "place": json.dumps([self.step, self.best_step, self.best_metrics])}
        with staged(self.path) as new:
            save_file(tensors, new, metadata)

    def restore(self, parameters: dict[str, Tensor], optimiser: torch.optim.Optimizer) -> None:
        if not self.path.exists():
            return
        with safe_open(self.path, "pt") as file, torch.no_grad():
            if file.metadata()["key"] != self.key:
                raise MPDError(
                    f"{self.path.parent} holds an unfinished run with other rows or settings, or of another "
                    "version of mpd. Finish it as it was started, or delete the folder."
                )
            self.step, self.best_step, self.best_metrics = json.loads(file.metadata()["place"])
            for key in file.keys():  # noqa: SIM118
                (part, name), values = key.split("/"), file.get_tensor(key)
                if part == "now":
                    parameters[name].copy_(values)
                elif part == "best":
                    self.best[name] = values.clone()
                else:
                    optimiser.state[parameters[name]][part] = values.to(parameters[name].device, copy=True)

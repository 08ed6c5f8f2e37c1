"""torch's modules: one of its own as a pure function, and another library's model as one."""

import torch

from gradbridge.adapters._contract.models import Models, SplitModel, StatelessModule
from gradbridge.adapters._torch.foreign_module import ForeignModule
from gradbridge.adapters._torch.module import PureModule


class TorchModels(Models):
    def owns(self, model: object) -> bool:
        return isinstance(model, torch.nn.Module)

    def purify(self, module: torch.nn.Module) -> StatelessModule:
        return PureModule(module)

    def assemble(self, model: SplitModel) -> torch.nn.Module:
        return ForeignModule(model)

"""Wrappers that steer by editing the model. They compose with each other, and with an energy search's own edit."""

from typing import Any

import numpy as np

from rage.core.pytree import Setting, setting, static
from rage.core.types import Edit, Model
from rage.decoding.wrappers import ModelEditor, Wrapper, add_residual_edit
from rage.steering.guidance import Guided


class ModelEditWrapper(Wrapper, ModelEditor):
    """Base class of a wrapper whose only effect is `edit_model`."""

    def remove_model_edit(self) -> Any:
        """Return the wrapped decoding strategy without this wrapper, whose only effect is on the model's forward pass.

        Before decoding, the engine calls `self.edit_model` to install that effect, such as guidance or activation
        addition. It then replaces the wrapper with this result, which only selects tokens.
        """
        return self.strategy


class GuidanceWrapper(ModelEditWrapper):
    """Runs `strategy` under classifier-free guidance. The other fields are those of `Guided`."""

    prefix: Setting = setting(low=0, dtype=np.int32, ndim=1)
    prefix_mask: Setting = setting(low=0, high=1, dtype=np.int32, ndim=1)
    scale: Setting = setting(low=0)
    start_token: int | None = static()

    def edit_model(self, model: Model) -> Model:
        """Return `model` under classifier-free guidance, with the logits u + `self.scale` * (c - u).

        u is the log-probability given the text alone, and c is that with the token ids `self.prefix` prepended, so a
        scale of 0 ignores the prefix. `prefix_mask` is 0 at the prefix's padding. The text's `start_token` (BOS) is
        dropped after the prefix, where it would start a new document.
        """
        return Guided(model, self.prefix, self.prefix_mask, self.scale, self.start_token)


class ResidualEditWrapper(ModelEditWrapper):
    """Runs `strategy` with `edit` applied to the output of the decoder's block `layer`."""

    edit: Edit
    layer: int = static()

    def edit_model(self, model: Model) -> Model:
        """Return `model` with the function `self.edit` applied to its residual stream after block `self.layer`.

        The function maps the residual [batch, hidden_size] and the generated-token counts [batch] to a new residual,
        for example by adding a steering vector.
        """
        return add_residual_edit(model, self.layer, self.edit)

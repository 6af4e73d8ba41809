"""Encoders that remember the episode.

The heads share one and read its features, so that TorchRL's losses work on plain transitions.
"""

from abc import abstractmethod

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_trading import keys
from trl_trading.errors import OptionError
from trl_trading.policies.encoders import Activation, Dense, Encoder, Widths
from trl_trading.policies.specs import Specs
from trl_trading.transforms import Feedback
from trl_trading.utils.options import checked


@checked
class Recurrent(Encoder):
    """A dense layer, then a recurrent layer for each of `hidden`. All heads share it.

    Its state travels in the TensorDict, as one vector that starts from zero with each episode.

    Args:
        feedback: also see the last action and reward, which the `Feedback` transform adds.
    """

    activation: Activation

    def __init__(
        self,
        specs: Specs,
        hidden: Widths = (64,),
        activation: Activation = "relu",
        feedback: bool = False,
    ) -> None:
        super().__init__(specs)
        if feedback and Feedback.ACTION not in specs.observations:
            raise OptionError("feedback", " needs the Feedback transform. Append it to the env.")
        self.hidden = hidden
        self.__dict__["activation"] = activation  # for the heads to copy, and so no submodule
        self.embed = Dense(self.size(), hidden[:1], activation)
        self.cells = nn.ModuleList(map(self.cell, (hidden[0], *hidden), hidden))
        self._sizes = [size * (1 + isinstance(self.cells[0], nn.LSTMCell)) for size in hidden]
        self.state_size, self.width = sum(self._sizes), hidden[0] + hidden[-1]

    @abstractmethod
    def cell(self, inputs: int, width: int) -> nn.LSTMCell | nn.GRUCell: ...

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        """One step: read the state that the last one left, and leave the next."""
        inputs = self.embed(self.flat(tensordict))
        state = tensordict.get(keys.RNN_STATE, None)
        if state is None:
            state = inputs.new_zeros(*inputs.shape[:-1], self.state_size)
        state = state * ~tensordict.get(keys.IS_INIT)
        output, after = self._advance(inputs, state)
        tensordict.set(keys.PREVIOUS_RNN_STATE, state).set(keys.RNN_STATE, after)
        return torch.cat([inputs, output], -1)

    def unroll(self, batch: TensorDictBase) -> None:
        """Write the features of `[sequences, time]` steps, and of each one's next observation.

        Each sequence starts from the state that was stored when it was collected.
        """
        inputs, goes_on = self.embed(self.flat(batch)), ~batch.get(keys.IS_INIT)
        state, outputs, states = batch.get(keys.PREVIOUS_RNN_STATE)[:, 0], [], []
        for step, keep in zip(inputs.unbind(1), goes_on.unbind(1), strict=True):
            output, state = self._advance(step, state * keep)
            outputs.append(output)
            states.append(state)
        batch.set(keys.FEATURES, torch.cat([inputs, torch.stack(outputs, 1)], -1))
        if (following := batch.get("next", None)) is not None:
            with torch.no_grad():
                inputs = self.embed(self.flat(following))
                output, _ = self._advance(inputs, torch.stack(states, 1))
                following.set(keys.FEATURES, torch.cat([inputs, output], -1))

    def _advance(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        batch, after = inputs.shape[:-1], []
        signal, state = inputs.reshape(-1, inputs.shape[-1]), state.reshape(-1, self.state_size)
        for cell, part in zip(self.cells, state.split(self._sizes, -1), strict=True):
            if isinstance(cell, nn.LSTMCell):
                signal, store = cell(signal, part.chunk(2, -1))
                after += [signal, store]
            else:
                signal = cell(signal, part)
                after.append(signal)
        return signal.view(*batch, -1), torch.cat(after, -1).view(*batch, -1)


class LSTM(Recurrent):
    """A dense layer, then an LSTM layer for each of `hidden`."""

    def cell(self, inputs: int, width: int) -> nn.LSTMCell:
        cell = nn.LSTMCell(inputs, width)
        nn.init.ones_(cell.bias_hh[width : 2 * width])  # start by remembering
        return cell


class GRU(Recurrent):
    """A dense layer, then a GRU layer for each of `hidden`."""

    def cell(self, inputs: int, width: int) -> nn.GRUCell:
        cell = nn.GRUCell(inputs, width)
        nn.init.ones_(cell.bias_hh[width : 2 * width])
        return cell

"""Converts the policies and checkpoints of formats 1 and 2, which hold each MLP as one vector.

``expected`` is always the agent's state in the current format, and supplies names and shapes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from torchrl_suft import SUFTMixin

Tensors = Mapping[str, Tensor]

_OUTPUT_PADDING = 16  # an MLP's output size was padded to a multiple of this
_PREFIXES = {"target": "target", "qvalue": "critics", "critic": "critic"}


def _split_mlp(flat: Tensor, prefix: str, expected: Tensors) -> dict[str, Tensor]:
    names = [n for n in expected if n.startswith(f"{prefix}.head.") and n.endswith(".weight")]
    weights = {}
    for name in names:
        *ensemble, output_size, input_size = expected[name].shape
        width = output_size + (-output_size % _OUTPUT_PADDING if name == names[-1] else 0)
        weight, bias, flat = flat.tensor_split([input_size * width, (input_size + 1) * width], -1)
        weights[name] = weight.reshape(*ensemble, input_size, width)[..., :output_size].mT
        weights[name.replace(".weight", ".bias")] = bias.reshape(*ensemble, -1)[..., :output_size]
    return weights


def _convert_weight(name: str, tensor: Tensor, expected: Tensors) -> dict[str, Tensor]:
    prefix = _PREFIXES.get(name.partition("_")[0], "actor")
    match name.split("."):
        case [*_, "flat"]:
            return _split_mlp(tensor, prefix, expected)
        case [*_, "convolutions", index, part]:
            return {f"{prefix}.encoder.{2 * int(index)}.{part}": tensor}
        case [*_, "weight"]:  # transposed, and for features in channels-last order
            return {f"{prefix}.encoder.7.weight": tensor.T.unflatten(1, (49, 64)).mT.flatten(1)}
        case [*_, "bias"]:
            return {f"{prefix}.encoder.7.bias": tensor}
        case [*_, "log_std"]:
            return {"actor.log_std": tensor[: len(expected["actor.log_std"])]}
        case _:
            return {"log_alpha": tensor[0]}


def migrate_policy(weights: Tensors, expected: Tensors) -> Tensors:
    """Returns the contents of ``policy.pt`` in the current format."""
    if not any(name.endswith("flat") for name in weights):
        return weights
    converted: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        converted |= _convert_weight(name, tensor, expected)
    return {name.removeprefix("actor."): tensor for name, tensor in converted.items()}


def migrate_checkpoint(state: dict[str, Any], expected: Tensors, loss: SUFTMixin) -> dict[str, Any]:
    """Returns a checkpoint in the current format. ``loss`` is the run's."""
    if "agent" not in state:
        return state
    agent = state["agent"]
    old, count = dict(agent["tensors"]), agent["count"]
    value_loss, term, *coeff_sum = old.pop("sums").tolist()
    if not coeff_sum:  # then the value loss included the term
        coeff = float(loss.suft_coeff)
        value_loss, coeff_sum = value_loss - coeff * term, [coeff * count]
    tensors = {
        "update_count": torch.tensor(float(agent["updates"])),
        "metric_sums": torch.tensor([value_loss, term, *coeff_sum, count, count]),
    }
    if "suft_scale.need" in old:
        tensors["suft_scale"] = old.pop("suft_scale.need").reshape(())
    names = [name for name in old if not name.startswith("adam.")]
    optimized = [[name for name in names if not name.startswith("target")]]
    if "log_alphas" in old:
        critics, actor = "qvalue_network_params.net.flat", "actor_network_params.net.flat"
        optimized = [[critics], [actor, "log_alphas"]]
    for name, tensor in old.items():
        prefix = ""
        if name.startswith("adam."):
            _, optimizer_index, weight_index, moment = name.split(".")
            name, prefix = optimized[int(optimizer_index)][int(weight_index)], f"{moment}."
        tensors |= {prefix + k: t for k, t in _convert_weight(name, tensor, expected).items()}
    buffer = _convert_buffer(agent["replay"]["rows"], loss) if agent["replay"] else {}
    return {**state, "tensors": tensors, **buffer}


def _convert_buffer(rows: dict[str, Any], loss: SUFTMixin) -> dict[str, Any]:
    frames = [frame.tobytes() for frame in rows["frames"].numpy()] if "frames" in rows else []
    if frames:
        observation, next_observation = rows["layout"].unbind(1)
        row_count = len(observation)
        rows = {name: column[:row_count] for name, column in rows["_storage"].items()}
        rows |= {"observation": observation, "next_observation": next_observation}
    transitions = {name.replace("next_", "next."): column for name, column in rows.items()}
    reward = transitions["next.reward"]
    checksum = loss.make_value_predictor().make_checksum("behavior_value")
    inputs = TensorDict(transitions, len(reward))
    inputs = inputs.exclude("observation") if frames else inputs  # a checksum omits images
    transitions[checksum.key] = checksum.compute(transitions["behavior_value"], inputs)
    transitions["next.state_value"] = torch.full_like(reward, torch.nan)  # not cached yet
    return {"transitions": transitions, "frames": frames}

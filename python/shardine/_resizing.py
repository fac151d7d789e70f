"""Hugging Face's `resize_token_embeddings`, which changes a weight's shape in place."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardine._compat.modules import own_parameters
from shardine._tensor.layout import full_copy


def with_full_embeddings(resize: Callable[..., Any]) -> Callable[..., Any]:
    """It runs on full tensors, which are then sharded as any new parameter is."""

    @functools.wraps(resize)
    def resizing(model: Any, *args: Any, **kwargs: Any) -> Any:
        if all(each is None for each in (*args, *kwargs.values())):
            return resize(model, *args, **kwargs)
        model.reshard()
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        fulls = {
            id(each): nn.Parameter(full_copy(each), each.requires_grad)
            for each in nn.ModuleList(layers).parameters()
            if isinstance(each, DTensor)
        }
        slots = [
            (own_parameters(module), key, shard)
            for module in model.modules()
            for key, shard in own_parameters(module).items()
            if id(shard) in fulls
        ]
        try:
            for parameters, key, shard in slots:
                parameters[key] = fulls[id(shard)]
            result = resize(model, *args, **kwargs)
        finally:
            for parameters, key, shard in slots:
                if parameters[key] is fulls[id(shard)] and parameters[key].shape == shard.shape:
                    parameters[key] = shard
        model._shardine.settle()
        return result

    return resizing

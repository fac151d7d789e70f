#pragma once

// The stored form of an optimizer, for every front end. A front end lists state by the position of
// each parameter. A checkpoint stores it under the parameter's key, so that a program may list its
// parameters in another order. If the model is not saved too, the position is used.

#include "checkpoint/format/manifest.h"
#include "checkpoint/item.h"

#include <c10/util/FunctionRef.h>

namespace shardine::detail {

/// The key in the checkpoint of each tensor that is saved or loaded.
using KeysByIdentity = std::map<Identity, std::string>;

// Note [Local state]
// State in a tensor subclass, such as torchao's quantized moments, is opaque: only the rank that
// has these rows can use it. It is stored as {"$local": {"rows", "value"}}, which is that rank's
// own value. The optimizer chooses by the size of a shard, so a rank may hold plain rows where
// another holds a subclass. Hence all sharded state of such an optimizer is stored this way.

/// The same optimizer, with all its sharded state as local state.
Item with_local_state(Item item);

/// The value that a checkpoint holds for an optimizer.
Json encode_optimizer(const Item& item, const KeysByIdentity& keys);

/// Asks for the tensor of a key, and replaces the key by the index that it will have. With
/// `parameter`, it asks for this rank's shard, sharded like that parameter.
using WantTensor = c10::function_ref<void(Json& key, std::optional<size_t> parameter)>;

/// The reverse of `encode_optimizer`, for the parameters of `present`. Throws a `Fault` unless they
/// are the parameters that were saved, in the same groups.
OptimizerState decode_optimizer(const Item& present, const Json& stored, const Manifest& manifest,
                                const KeysByIdentity& keys, WantTensor want);

}  // namespace shardine::detail

#pragma once

// An optimizer's state goes by position in a front end, and by the key of each parameter in a
// checkpoint, so that it finds its parameter in a program that lists them in another order. A
// parameter that is not saved with it goes by its position.

#include "checkpoint/item.h"

namespace shardine::detail {

/// The key in the checkpoint of each tensor that is saved or loaded.
using KeysByIdentity = std::map<Identity, std::string>;

// Note [Local state]
// State in a tensor subclass, such as torchao's quantized moments, is opaque: only the rank that
// has these rows can use it. It is stored as {"$local": {"rows", "value"}}, which is that rank's
// own value. The optimizer chooses by the size of a shard, so a rank may hold plain rows where
// another holds a subclass. Hence all sharded state of such an optimizer is stored this way.

/// Whether an item is an optimizer that has local state on this rank.
bool has_local_state(const Item& item);
/// The same optimizer, with all its sharded state as local state.
Item with_local_state(Item item);
/// Throws a `Fault` if a parameter's stored state has local state of other rows than this rank's.
void check_local_state(const Json& state, const Shard& parameter, size_t index);

/// The value that a checkpoint holds for an optimizer.
Json stored_optimizer(const Item& item, const KeysByIdentity& keys);

/// The reverse, for the parameters of `present`. It adds "dtypes_match", a flag for each. Throws a
/// `Fault` unless they are the parameters that were saved, in the same groups.
Json optimizer_for(const Item& present, const Json& stored, const KeysByIdentity& keys);

}  // namespace shardine::detail

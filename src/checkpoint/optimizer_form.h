#pragma once

// An optimizer's state goes by position in a front end, and by the key of each parameter in a
// checkpoint, so that it finds its parameter in a program that lists them in another order. A
// parameter that is not saved with it goes by its position.

#include "checkpoint/item.h"

namespace shardine::detail {

/// The key in the checkpoint of each tensor that is saved or loaded.
using KeysByIdentity = std::map<Identity, std::string>;

/// The value that a checkpoint holds for an optimizer.
Json stored_optimizer(const Item& item, const KeysByIdentity& keys);

/// The reverse, for the parameters of `present`. It adds "dtypes_match", a flag for each. Throws a
/// `Fault` unless they are the parameters that were saved, in the same groups.
Json optimizer_for(const Item& present, const Json& stored, const KeysByIdentity& keys);

}  // namespace shardine::detail

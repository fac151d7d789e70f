#pragma once

#include <shardine/error.h>

namespace shardine::detail {

/// For a front end: `translate` throws what should leave a backward in the place of a `PeerError`
/// from one of the hooks in compat/autograd.h and compat/leaves.h.
void translate_peer_errors_of_hooks(void (*translate)(const PeerError&));

}  // namespace shardine::detail

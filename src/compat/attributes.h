#pragma once

// The private attributes of torch's Python objects that the bindings read on hot paths.
// `shardine._compat` reads the same ones, so its tests cover these.

namespace shardine::detail::attribute {

// Of a DTensor.
inline constexpr const char* kLocalTensor = "_local_tensor";
inline constexpr const char* kSpec = "_spec";

// Of an nn.Module.
inline constexpr const char* kParameters = "_parameters";
inline constexpr const char* kBuffers = "_buffers";
inline constexpr const char* kChildren = "_modules";

}  // namespace shardine::detail::attribute

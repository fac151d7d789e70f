#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace shardine::detail {

/// Makes every access to this storage's memory throw `text`. Shapes and views still work.
void lock_storage(const c10::Storage& storage, const std::string& text);
void unlock_storage(const c10::Storage& storage);

/// Whether reading this tensor throws, as it does for the weights of a sharded module.
bool is_locked(const at::Tensor& tensor);

}  // namespace shardine::detail

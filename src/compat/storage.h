#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace shardine::detail {

/// Makes every access to this storage's memory throw `text`. Shapes and views still work.
void lock_storage(const c10::Storage& storage, const std::string& text);
void unlock_storage(const c10::Storage& storage);

/// Whether reading this tensor throws, as it does for the weights of a sharded module.
bool is_locked(const at::Tensor& tensor);

/// The address of its memory, or null. Unlike `data()`, it works on a locked storage.
void* unchecked_data(const c10::Storage& storage);

/// `numpy()` turns this off for good, and no public call turns it on again.
void set_resizable(const c10::Storage& storage, bool resizable);

/// How large its storage must be for this tensor's shape, strides and offset.
size_t bytes_needed_by(const at::Tensor& tensor);

}  // namespace shardine::detail

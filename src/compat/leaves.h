#pragma once

// What the engine asks of autograd about a leaf's gradient: its hooks, and its accumulator.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>

namespace shardine::detail {

/// Calls `arrived` whenever a gradient has been added to this leaf.
void after_gradient_of(const at::Tensor& leaf, std::function<void()> arrived);
/// Likewise, for a leaf whose gradient `step` uses up at once. A null `step` removes it.
void set_gradient_sink(const at::Tensor& leaf, std::function<void()> step);
bool has_gradient_sink(const at::Tensor& leaf);

/// Calls `coming` before a gradient is added to this leaf, for as long as the result lives.
std::shared_ptr<void> before_gradient_of(const at::Tensor& leaf, std::function<void()> coming);

/// Whether this thread is adding to the leaf's gradient. No hook may then be put before that.
bool is_accumulating_into(const at::Tensor& leaf);

/// The user's hooks on a leaf, for a gradient that does not come through autograd.
bool has_gradient_hooks(const at::Tensor& leaf);
bool has_post_accumulate_hooks(const at::Tensor& leaf);
at::Tensor run_gradient_hooks(const at::Tensor& leaf, at::Tensor gradient);
void run_post_accumulate_hooks(const at::Tensor& leaf);

/// Gives the graphs of `unsharded` an edge to `handle`, along which no gradient travels, for as
/// long as the result or a graph lives. So `backward(inputs=handle)` reaches that parameter, where
/// it would else do nothing and say nothing; `autograd.grad` cannot work, and throws with the
/// `title`.
std::shared_ptr<void> add_edge_to_handle(const at::Tensor& unsharded, const at::Tensor& handle,
                                         const std::string& title);

/// The leaf's gradient will be added up on the current stream, as it would be if this were its
/// first use.
void accumulate_on_current_stream(const at::Tensor& leaf);

/// Removes that edge if the handle's contents were swapped since, as `Module.to` does.
void remove_stale_edge(const at::Tensor& unsharded, const at::Tensor& handle);

}  // namespace shardine::detail

#pragma once

// All that the engine asks of autograd.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace shardine::detail {

/// Whether this thread is running a node of some backward.
bool in_backward();

/// The sequence number that the next autograd node of this thread will get.
uint64_t next_node_number();

/// Calls `reached` before a backward runs the node that made `output`, unless that node is older
/// than `first_node`. Returns whether there was such a node.
bool before_backward_of(const at::Tensor& output, uint64_t first_node,
                        const std::function<void()>& reached);

/// Calls `arrived` whenever a gradient has been added to this leaf.
void after_gradient_of(const at::Tensor& leaf, std::function<void()> arrived);

/// Calls `done` when the running backward ends, or `failed` if it, or `done`, throws.
void at_end_of_backward(std::function<void()> done, std::function<void()> failed);

/// Makes a backward from `outputs` throw `text` if it asks for the gradients of `leaves` by name.
/// The leaves are not in the graph, so such a backward would else do nothing and say nothing.
void refuse_selective_backward(std::span<const at::Tensor> outputs, uint64_t first_node,
                               const std::vector<at::Tensor>& leaves, std::string text);

}  // namespace shardine::detail

#pragma once

// The names that a C++ block of the manual may use without making them. Such a block is never
// called, so a declaration is enough.

#include <shardine/shardine.h>

#include <torch/data/example.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

struct NetImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x);
};
TORCH_MODULE(Net);

struct Dataset {
  [[nodiscard]] size_t size() const;
  std::vector<torch::data::Example<>> get_batch(const std::vector<size_t>& indices);
};

extern const shardine::Group world;
/// Not sharded.
extern Net net;
extern shardine::Sharded<NetImpl> model;
extern shardine::optim::AdamW optimizer;
extern torch::Tensor x;
extern torch::Tensor y;
extern Dataset dataset;
extern Dataset held_out;
extern double validation_loss;
torch::Tensor loss_function(const torch::Tensor& output, const torch::Tensor& target);

#pragma once

#include <shardine/unit.h>

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <vector>

struct GptConfig {
  int64_t vocabulary;
  int64_t context;
  int64_t width;  ///< a multiple of 64, the size of a head
  int64_t layers;
};

/// Causal attention and an MLP, each behind a LayerNorm.
class BlockImpl : public torch::nn::Module {
 public:
  explicit BlockImpl(int64_t width);
  torch::Tensor forward(torch::Tensor x);

 private:
  torch::nn::LayerNorm attention_norm_;
  torch::nn::Linear qkv_;
  torch::nn::Linear projection_;
  torch::nn::LayerNorm mlp_norm_;
  torch::nn::Linear up_;
  torch::nn::Linear down_;
};
TORCH_MODULE(Block);

/// An ordinary module, but for the word `unit`. It runs unsharded too.
class GptImpl : public torch::nn::Module {
 public:
  explicit GptImpl(const GptConfig& config);
  /// From tokens [batch, time] to logits [batch, time, vocabulary].
  torch::Tensor forward(const torch::Tensor& tokens);

 private:
  torch::nn::Embedding tokens_;
  torch::nn::Embedding positions_;
  std::vector<shardine::Unit<Block>> blocks_;
  torch::nn::LayerNorm norm_;
  torch::nn::Linear head_;
};
TORCH_MODULE(Gpt);

/// The mean cross-entropy, in nats per token.
torch::Tensor loss_of(const torch::Tensor& logits, const torch::Tensor& targets);

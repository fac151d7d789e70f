#include "gpt.h"

#include <torch/nn/modules/container/modulelist.h>

namespace nn = torch::nn;

namespace {

constexpr int64_t kHeadSize = 64;

nn::LayerNorm layer_norm(int64_t width) { return nn::LayerNorm(nn::LayerNormOptions({width})); }

}  // namespace

BlockImpl::BlockImpl(int64_t width)
    : attention_norm_(register_module("attention_norm", layer_norm(width))),
      qkv_(register_module("qkv", nn::Linear(width, 3 * width))),
      projection_(register_module("projection", nn::Linear(width, width))),
      mlp_norm_(register_module("mlp_norm", layer_norm(width))),
      up_(register_module("up", nn::Linear(width, 4 * width))),
      down_(register_module("down", nn::Linear(4 * width, width))) {}

torch::Tensor BlockImpl::forward(torch::Tensor x) {
  const auto heads =
      qkv_(attention_norm_(x)).unflatten(2, {3, -1, kHeadSize}).permute({2, 0, 3, 1, 4}).unbind(0);
  const auto attended =
      torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0, /*is_causal=*/true);
  x = x + projection_(attended.transpose(1, 2).flatten(2));
  return x + down_(torch::gelu(up_(mlp_norm_(x))));
}

GptImpl::GptImpl(const GptConfig& config)
    : tokens_(register_module("tokens", nn::Embedding(config.vocabulary, config.width))),
      positions_(register_module("positions", nn::Embedding(config.context, config.width))),
      norm_(register_module("norm", layer_norm(config.width))),
      head_(register_module(
          "head", nn::Linear(nn::LinearOptions(config.width, config.vocabulary).bias(false)))) {
  auto list = register_module("blocks", nn::ModuleList());
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    list->push_back(blocks_.emplace_back(shardine::unit(Block(config.width))));
  }
  const torch::NoGradGuard no_grad;
  tokens_->weight.mul_(0.1);
  positions_->weight.mul_(0.1);
}

torch::Tensor GptImpl::forward(const torch::Tensor& tokens) {
  auto x = tokens_(tokens) + positions_(torch::arange(tokens.size(1)));
  for (const auto& block : blocks_) {
    x = block(x);
  }
  return head_(norm_(x));
}

torch::Tensor loss_of(const torch::Tensor& logits, const torch::Tensor& targets) {
  return torch::cross_entropy_loss(logits.flatten(0, 1), targets.flatten());
}

#include "reference.h"

#include <torch/jit.h>

namespace {

shardine::ShardOptions in_bf16() { return {.mp_policy = {.param_dtype = at::kBFloat16}}; }

TEST(Precision, ANormKeepsItsWeightsAndStatisticsInFloat) {
  const Build build = [](Net& net) {
    return [first = net.add("first", nn::Linear(5, 5)),
            norm = net.add_unit("norm", nn::BatchNorm1d(5))](const at::Tensor& x, int) mutable {
      return norm(first(x));
    };
  };
  const auto model = sharded(build, in_bf16());
  const auto plain = unsharded(build);
  const at::Tensor output = model(batch_of(0, 0), 0);
  output.sum().backward();
  EXPECT_EQ(output.scalar_type(), at::kBFloat16);
  plain->forward(batch_of(0, 0), 0);
  EXPECT_TRUE(is_close(model.module().buffers()[1], plain->buffers()[1], 0.02));
}

struct Cache {
  std::vector<at::Tensor> keys;
  int64_t length = 0;
  auto tensors() { return std::tie(keys); }
};

struct Writer : nn::Module {
  nn::Linear linear = register_module("linear", nn::Linear(5, 5));

  at::Tensor forward(const at::Tensor& x, at::Tensor& state, std::vector<at::Tensor>& losses,
                     Cache& cache, bool fails) {
    TORCH_CHECK(!fails, "the planted fault");
    losses.push_back(linear(x).square().mean().to(at::kFloat));
    state = linear(state);
    cache.keys[0][cache.length++] = 2;
    x[0] = 3;
    return linear(state);
  }
};

TEST(Arguments, WritesToThemReachTheCallerThoughTheyWereCast) {
  const auto model = shardine::shard(std::make_shared<Writer>(), world(), in_bf16());
  for (const bool is_inference : {false, true}) {
    const c10::InferenceMode mode(is_inference);
    const at::Tensor kept = at::rand({});
    at::Tensor state = batch_of(0, 0);
    std::vector<at::Tensor> losses{kept};
    Cache cache{.keys = {batch_of(1, 0)}};
    const at::Tensor x = batch_of(2, 0);
    EXPECT_TRUE(throws_with([&] { model(x, state, losses, cache, true); }, {"planted"}));
    EXPECT_EQ(state.scalar_type(), at::kFloat);
    EXPECT_TRUE(losses[0].is_same(kept));

    model(x, state, losses, cache, false);
    ASSERT_EQ(losses.size(), 2);
    EXPECT_TRUE(losses[0].is_same(kept));
    EXPECT_EQ(losses[1].requires_grad(), !is_inference);
    EXPECT_EQ(state.scalar_type(), at::kBFloat16);
    EXPECT_EQ(cache.length, 1);
    const at::Tensor expected = batch_of(1, 0);
    expected[0] = 2;
    EXPECT_TRUE(cache.keys[0].equal(expected));
    EXPECT_TRUE(x[0].eq(3).all().item<bool>());
    EXPECT_TRUE(x[1].equal(batch_of(2, 0)[1]));
  }
}

TEST(Arguments, AScriptModuleAppendsToTheCallersList) {
  torch::jit::Module script("Appends");
  script.register_parameter("weight", torch::ones({5}).requires_grad_(), /*is_buffer=*/false);
  script.define(R"(
def forward(self, seen: List[Tensor]):
    seen.append(seen[0] * self.weight)
    return seen[1]
)");
  const auto model = shardine::shard(script, world(), in_bf16());
  const at::Tensor x = batch_of(0, 0);
  const c10::List<at::Tensor> seen({x});
  model(std::vector<c10::IValue>{seen});
  ASSERT_EQ(seen.size(), 2);
  EXPECT_TRUE(seen.get(0).is_same(x));
  EXPECT_TRUE(seen.get(1).equal(x.to(at::kBFloat16)));
}

}  // namespace

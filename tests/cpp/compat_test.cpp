// What Shardine assumes of torch's private interfaces. If a test here fails with a new torch,
// change src/compat, with a branch on the version.

#include "compat/accelerator.h"
#include "compat/autograd.h"
#include "compat/dispatch.h"
#include "compat/foreach.h"
#include "compat/gloo_backend.h"
#include "compat/leaves.h"
#include "compat/module.h"
#include "compat/operators.h"
#include "compat/process_group.h"
#include "compat/saved_tensors.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "reference.h"
#include "sharding/random_fills.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/FunctionalTensorWrapper.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <set>

namespace compat_test {
namespace {

namespace compat = shardine::detail;

at::Tensor leaf() { return torch::ones(2).requires_grad_(); }

struct Opaque : torch::autograd::Function<Opaque> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    return x * 1;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    return gradients;
  }
};

TEST(Compat, ABumpedVersionMakesAGraphStale) {
  const at::Tensor weight = leaf();
  const at::Tensor loss = weight.square().sum();
  compat::bump_version(weight);
  EXPECT_EQ(compat::version_of(weight), 1);
  EXPECT_TRUE(throws_with([&] { loss.backward(); }, {"inplace operation"}));
}

TEST(Compat, TwoTensorsCanShareAVersionCounter) {
  const at::Tensor first = torch::ones(1);
  const at::Tensor second = torch::ones(1);
  compat::share_version_counter(first, second);
  first.zero_();
  second.zero_();
  EXPECT_EQ(compat::version_of(first), 2);
  EXPECT_EQ(compat::version_of(second), 2);
}

TEST(Compat, ACopyOfAVersionCounterGoesOnCounting) {
  const at::Tensor tensor = torch::ones(1);
  const c10::VariableVersion counter = compat::version_counter_of(tensor);
  tensor.zero_();
  EXPECT_EQ(counter.current_version(), 1);
}

TEST(Compat, AnInferenceTensorHasNoVersion) {
  const at::Tensor normal = torch::ones(1).zero_();
  const at::Tensor inference = [] {
    const c10::InferenceMode mode;
    return torch::ones(1);
  }();
  compat::share_version_counter(inference, normal);
  compat::bump_version(inference);
  EXPECT_EQ(compat::version_of(inference), 0);
}

TEST(Compat, TensorsWithoutOwnMemoryAreWrappers) {
  const at::Tensor plain = torch::ones(1);
  const at::Tensor zeros = at::_efficientzerotensor({1});
  EXPECT_TRUE(compat::is_zero_tensor(zeros));
  EXPECT_TRUE(compat::is_wrapper(zeros));
  EXPECT_TRUE(compat::is_wrapper(at::functionalization::impl::to_functional_tensor(plain)));
  EXPECT_FALSE(compat::is_wrapper(plain) || compat::is_python_subclass(plain));
}

TEST(Compat, AViewOfAViewKnowsTheFirstBase) {
  const at::Tensor base = torch::ones({2, 2});
  EXPECT_TRUE(compat::base_of(base[0][1]).is_same(base));
  EXPECT_TRUE(compat::base_of(base).is_same(base));
}

TEST(Compat, ATensorOnAStorageIsANormalOneEvenInInferenceMode) {
  const at::Tensor source = torch::arange(6, at::kFloat);
  const c10::InferenceMode mode;
  const at::Tensor odd = compat::tensor_on(source.storage(), {3}, {2}, at::kFloat, 1);
  EXPECT_FALSE(odd.is_inference());
  EXPECT_TRUE(odd.equal(torch::tensor({1.F, 3.F, 5.F})));
  EXPECT_EQ(compat::bytes_needed_by(odd), source.nbytes());
}

TEST(Compat, ATensorLeavesTheMetaDeviceAsTheSameObject) {
  const at::Tensor weight = torch::empty(2, at::kMeta).requires_grad_();
  compat::leave_meta_device(weight, torch::ones(2, at::kDouble));
  weight.sum().backward();
  EXPECT_TRUE(weight.equal(torch::ones(2)));
  EXPECT_TRUE(weight.grad().equal(torch::ones(2)));
}

TEST(Compat, ALockedStorageThrowsOurTextAndStillHasViews) {
  const at::Tensor tensor = torch::ones(2);
  const c10::Storage& storage = tensor.storage();
  EXPECT_EQ(compat::unchecked_data(storage), tensor.data_ptr());
  compat::lock_storage(storage, "our text");
  EXPECT_TRUE(compat::is_locked(tensor[0]));
  EXPECT_TRUE(throws_with([&] { std::ignore = tensor.sum(); }, {"our text"}));
  EXPECT_NO_THROW(compat::unchecked_data(storage));

  compat::unlock_storage(storage);
  storage.set_data_ptr(c10::GetAllocator(at::kCPU)->allocate(storage.nbytes()));
  EXPECT_FALSE(compat::is_locked(tensor));
  EXPECT_EQ(tensor.fill_(2).sum().item<float>(), 4);
}

TEST(Compat, AStorageCanBecomeResizableAgain) {
  const at::Tensor tensor = torch::ones(1);
  compat::set_resizable(tensor.storage(), false);
  EXPECT_THROW(tensor.resize_(100), c10::Error);
  compat::set_resizable(tensor.storage(), true);
  EXPECT_EQ(tensor.resize_(200).storage().nbytes(), 200 * sizeof(float));
}

TEST(Compat, DetachPassesATagOnAndCloneDoesNot) {
  // Any other tag needs the same registration, which is made only once.
  const at::Tensor local = torch::ones(1);
  compat::draw_as_full_tensor(local, compat::ShardSpec({2}, compat::RankMesh(1, {0, 1}, 2)));
  ASSERT_TRUE(compat::tag_of(local));
  EXPECT_EQ(compat::tag_of(local.detach()), compat::tag_of(local));
  EXPECT_FALSE(compat::tag_of(local.clone()));
  EXPECT_EQ(local.add(1).item<float>(), 2);

  torch::manual_seed(0);
  const at::Tensor full = torch::rand(2);
  torch::manual_seed(0);
  EXPECT_TRUE(local.view({1, 1}).uniform_().squeeze().equal(full[1])) << "not intercepted";
}

TEST(Compat, ForeachOperationsGiveWhatThePlainOnesGive) {
  const std::vector<at::Tensor> a{torch::tensor({-4.F, 9.F})};
  const std::vector<at::Tensor> b{torch::tensor({2.F, 3.F})};
  EXPECT_TRUE(compat::foreach_sqrt(compat::foreach_abs(a))[0].equal(b[0]));
  EXPECT_TRUE(compat::foreach_add(a, b)[0].equal(a[0] + b[0]));
  EXPECT_TRUE(compat::foreach_sub(a, b)[0].equal(a[0] - b[0]));
  EXPECT_TRUE(compat::foreach_mul(a, b)[0].equal(a[0] * b[0]));
  EXPECT_TRUE(compat::foreach_div(a, b)[0].equal(a[0] / b[0]));
  EXPECT_TRUE(compat::foreach_clamp_min(a, b)[0].equal(a[0].maximum(b[0])));
  EXPECT_TRUE(compat::foreach_clamp_max(a, b)[0].equal(a[0].minimum(b[0])));
  compat::foreach_copy_(a, b);
  compat::foreach_mul_(a, torch::tensor(2.F));
  EXPECT_TRUE(a[0].equal(b[0] * 2));
}

TEST(Compat, AnAcceleratorsStreamsNeedNoHeaderOfItsBackend) {
  EXPECT_EQ(compat::device_count(c10::DeviceType::FPGA), 0);
  ASSERT_GT(compat::device_count(accelerator().type()), 0);
  const at::Device device = compat::current_device(accelerator().type());
  const c10::Stream other = compat::high_priority_stream(device);
  EXPECT_NE(compat::current_stream(device), other);
  const c10::StreamGuard guard(other);
  EXPECT_EQ(compat::current_stream(device), other);
}

TEST(Compat, AGlooBackendWorksWithoutGloosHeaders) {
  const auto backend = compat::make_gloo_backend(
      c10::make_intrusive<c10d::HashStore>(),
      {.rank = 0, .size = 1, .timeout = std::chrono::seconds(60), .on_one_host = true});
  std::vector<at::Tensor> tensors{torch::ones(1)};
  EXPECT_TRUE(backend->allreduce(tensors)->wait());
  EXPECT_EQ(backend->getBackendName(), "gloo");
}

TEST(Compat, AModuleTellsOfItsDefaultArguments) {
  nn::LSTMImpl module(1, 1);
  EXPECT_TRUE((module.*compat::DefaultArguments::kHas)());
  EXPECT_EQ((module.*compat::DefaultArguments::kRequired)(), 1);
}

TEST(Compat, HooksRunInTheOrderOfABackward) {
  const at::Tensor weight = leaf();
  const at::Tensor older = weight * 2;
  const uint64_t first_node = compat::next_node_number();
  const at::Tensor loss = older.sum();
  std::string calls;
  const auto note = [&](const char* text) { return [&calls, text] { calls += text; }; };
  EXPECT_FALSE(compat::before_backward_of(older, first_node, 0, note("older ")));
  EXPECT_TRUE(compat::before_backward_of(loss, first_node, 0, [&] {
    calls += compat::in_backward() ? "node " : "outside ";
    compat::at_end_of_backward(note("done"), note("failed"));
  }));
  const auto kept = compat::before_gradient_of(weight, note("coming "));
  compat::before_gradient_of(weight, note("released "));
  compat::after_gradient_of(weight, note("arrived "));
  loss.backward();
  EXPECT_EQ(calls, "node coming arrived done");
  EXPECT_FALSE(compat::in_backward());
}

TEST(Compat, WhatEndsABackwardIsDestroyedBeforeThatReturns) {
  const at::Tensor loss = torch::ones(2, accelerator()).requires_grad_().sum();
  const auto owned = std::make_shared<int>();
  int64_t owners = 0;
  compat::before_backward_of(loss, 0, 0, [&] {
    compat::at_end_of_backward([owned] {}, [owned] {});
    compat::at_end_of_backward([&] { owners = owned.use_count(); }, nullptr);
  });
  loss.backward();
  EXPECT_EQ(owners, 1);
}

TEST(Compat, AFailedBackwardSaysSoBeforeItThrows) {
  const at::Tensor weight = leaf();
  const at::Tensor loss = weight.sum();
  std::string outcome;
  compat::before_backward_of(loss, 0, 0, [&] {
    compat::at_end_of_backward([&] { outcome = "done"; }, [&] { outcome = "failed"; });
  });
  compat::after_gradient_of(weight, [] { throw std::runtime_error("ours"); });
  EXPECT_TRUE(throws_with([&] { loss.backward(); }, {"ours"}));
  EXPECT_EQ(outcome, "failed");
}

TEST(Compat, EachBackwardHasANumberAndCanBeWatchedUntilItEndsOrFails) {
  std::set<int> numbers;
  for (const bool fails : {false, true}) {
    const at::Tensor loss = leaf().sum();
    std::function<bool()> has_ended;
    compat::before_backward_of(loss, 0, 0, [&] {
      numbers.insert(compat::running_backward_id());
      has_ended = compat::watch_running_backward();
      EXPECT_FALSE(has_ended());
      if (fails) {
        throw std::runtime_error("ours");
      }
    });
    EXPECT_EQ(static_cast<bool>(throws_with([&] { loss.backward(); }, {"ours"})), fails);
    EXPECT_TRUE(has_ended());
  }
  EXPECT_EQ(numbers.size(), 2);
}

TEST(Compat, OnlyAnAcceleratorsBackwardRunsOnAutogradsThread) {
  for (const at::Device device : {at::Device(at::kCPU), accelerator()}) {
    const at::Tensor loss = torch::ones(2).to(device).requires_grad_().sum();
    std::optional<bool> is_on_it;
    compat::before_backward_of(loss, 0, 0, [&] { is_on_it = compat::on_autograd_thread(); });
    loss.backward();
    EXPECT_EQ(is_on_it, !device.is_cpu()) << device;
  }
  EXPECT_FALSE(compat::on_autograd_thread());
}

TEST(Compat, ALeafsHooksCanRunWithoutABackward) {
  const at::Tensor weight = leaf();
  EXPECT_FALSE(compat::has_gradient_hooks(weight));
  weight.register_hook([](const at::Tensor& gradient) { return gradient + 1; });
  weight.register_hook([](const at::Tensor& gradient) { return gradient * 3; });
  EXPECT_TRUE(compat::has_gradient_hooks(weight));
  EXPECT_TRUE(compat::run_gradient_hooks(weight, torch::ones(2)).equal(torch::full(2, 6.F)));

  int calls = 0;
  compat::run_post_accumulate_hooks(weight);
  compat::after_gradient_of(weight, [&] { ++calls; });
  compat::run_post_accumulate_hooks(weight);
  EXPECT_EQ(calls, 1);
}

TEST(Compat, TheGraphOfABackwardShowsWhenEachGradientArrives) {
  const at::Tensor early = leaf();
  const at::Tensor late = leaf();
  const auto foreseen = [](const at::Tensor& loss, const std::vector<at::Tensor>& inputs = {}) {
    decltype(compat::foresee_gradients()) arrivals;
    compat::before_backward_of(loss, 0, 0, [&] { arrivals = compat::foresee_gradients(); });
    torch::autograd::backward({loss}, {}, false, false, inputs);
    return arrivals;
  };
  const auto arrivals = foreseen((late.exp() + early).sum());
  ASSERT_EQ(arrivals.size(), 2);
  EXPECT_GT(arrivals.at(early.unsafeGetTensorImpl()), arrivals.at(late.unsafeGetTensorImpl()));
  EXPECT_TRUE(foreseen((late + early).sum(), {late}).empty());
  EXPECT_TRUE(foreseen(Opaque::apply(late).sum()).empty());
}

TEST(Compat, TheGraphOfABackwardShowsWhichHooksItWillCall) {
  const at::Tensor first = leaf();
  const at::Tensor second = leaf();
  const auto foreseen = [&](const std::vector<at::Tensor>& inputs) {
    const std::array terms{first * 2, second * 2};
    const at::Tensor loss = (terms[0] + terms[1]).sum();
    uint64_t labels = 0;
    compat::before_backward_of(terms[0], 0, 1, [] {});
    compat::before_backward_of(terms[1], 0, 10, [] {});
    compat::before_backward_of(loss, 0, 100, [&] { labels = compat::foresee_labels(); });
    torch::autograd::backward({loss}, {}, false, false, inputs);
    return labels;
  };
  EXPECT_EQ(foreseen({}), 111);
  EXPECT_EQ(foreseen({second}), 110);
}

TEST(Compat, TheFirstNodeOfARangeThatWillRunCanBeHookedOnce) {
  const at::Tensor before = at::ones({}).requires_grad_() * 2;
  const uint64_t first = compat::next_node_number();
  const at::Tensor kept = before.sin().cos();
  const at::Tensor dropped = kept.exp();
  const compat::NodeRange range = compat::nodes_since(first);
  const at::Tensor loss = kept.tan();
  std::string order;
  before.register_hook([&](const at::Tensor& /*gradient*/) { order += "before"; });
  const auto make_hook = [&] { return std::function<void()>([&] { order += "range, "; }); };
  const compat::BackwardGraph graph({&loss, 1});
  graph.before_entering(range, 7, make_hook);
  graph.before_entering(range, 7, make_hook);
  graph.before_entering({.thread = range.thread + 1, .first = 0, .end = range.end}, 8, make_hook);
  loss.backward();
  EXPECT_EQ(order, "range, before");
}

TEST(Compat, HooksBeforeAGradientDoNotPileUp) {
  const at::Tensor leaf = at::ones({}).requires_grad_();
  const at::Tensor loss = leaf * 2;
  int calls = 0;
  for (int step = 0; step < 3; ++step) {
    const auto token = compat::before_gradient_of(leaf, [&] { ++calls; });
    loss.backward({}, /*retain_graph=*/true);
  }
  EXPECT_EQ(calls, 3);
  EXPECT_EQ(loss.grad_fn()->next_edge(0).function->pre_hooks().size(), 1);
}

TEST(Compat, ARunningBackwardTellsWhenARangeOfItsNodesIsDone) {
  std::string order;
  const auto noting = [&](const at::Tensor& tensor, char name) {
    compat::before_backward_of(tensor, 0, 0, [&order, name] { order += name; });
    return tensor;
  };
  const at::Tensor before = noting(leaf() * 2, 'a');
  const uint64_t first = compat::next_node_number();
  const at::Tensor left = noting(before * 2, 'b');
  const at::Tensor inside = left + noting(before.exp(), 'c');
  const uint64_t end = compat::next_node_number();
  compat::before_backward_of(inside, 0, 0,
                             [&] { compat::after_nodes(first, end, [&] { order += '!'; }); });
  inside.sum().backward();
  EXPECT_EQ(order, "cb!a");
}

TEST(Compat, ALeafsGradientCanBeAddedUpOnAnotherStream) {
  const at::Tensor weight = torch::ones(2, accelerator()).requires_grad_();
  const auto edge = compat::add_edge_to_handle(weight, leaf(), "'w'");
  const c10::Stream side = compat::high_priority_stream(weight.device());
  std::optional<c10::Stream> seen;
  compat::after_gradient_of(weight, [&] { seen = compat::current_stream(weight.device()); });
  EXPECT_TRUE(compat::has_post_accumulate_hooks(weight));
  compat::current_stream(weight.device()).synchronize();
  const c10::StreamGuard guard(side);
  compat::accumulate_on_current_stream(weight);
  weight.sum().backward();
  side.synchronize();
  EXPECT_EQ(seen, side);
}

TEST(Compat, ChunkCatPadsAndWidens) {
  const at::Tensor rows = torch::empty({2, 3});
  compat::chunk_cat({torch::arange(1, 4, at::kBFloat16), torch::arange(4, 6, at::kBFloat16)}, rows);
  EXPECT_TRUE(rows.equal(torch::tensor({{1.F, 2.F, 4.F}, {3.F, 0.F, 5.F}})));
}

TEST(Compat, AProcessGroupCanBeMadeAroundABackend) {
  const auto gloo = compat::make_gloo_backend(
      c10::make_intrusive<c10d::HashStore>(),
      {.rank = 0, .size = 1, .timeout = std::chrono::seconds(60), .on_one_host = true});
  const auto group = compat::process_group_around(gloo, c10::kCPU);
  EXPECT_EQ(compat::backend_name(*group, c10::kCPU), "gloo");
  EXPECT_EQ(compat::backend_name(*group, c10::kCUDA), "");
  const at::Tensor input = torch::arange(3.);
  const at::Tensor outputs = torch::zeros({3, 3});
  compat::all_gather_single(*group, outputs[0], input, {})->wait();
  compat::reduce_scatter_single(*group, outputs[1], input, {})->wait();
  compat::all_to_all_single(*group, outputs[2], input, {})->wait();
  EXPECT_TRUE(outputs.equal(input.expand({3, 3})));
}

TEST(Compat, AScopeTakesWhatAutogradSavesAndKnowsWhetherTheGraphStays) {
  struct Doubled final : compat::SavedTensor {
    explicit Doubled(std::vector<bool>& of_test) : keeps(of_test) {}
    void call_pack_hook(const at::Tensor& tensor) override { saved = tensor.detach() * 2; }
    at::Tensor call_unpack_hook() override {
      keeps.push_back(compat::backward_keeps_graph());
      return saved;
    }
    std::vector<bool>& keeps;
    at::Tensor saved;
  };
  std::vector<bool> keeps;
  const at::Tensor x = leaf();
  at::Tensor loss;
  {
    const compat::SavedTensorScope scope([&] { return std::make_unique<Doubled>(keeps); });
    loss = x.sin().sum();
  }
  loss.backward({}, /*retain_graph=*/true);
  EXPECT_TRUE(x.grad().allclose((x * 2).cos()));
  (loss + x.sin().sum()).backward();
  EXPECT_EQ(keeps, (std::vector{true, false}));
}

TEST(Compat, AThreadCanDrawFromAGeneratorOfItsOwn) {
  compat::ThreadGenerator::prepare();
  torch::manual_seed(7);
  const at::Tensor first = torch::rand(3);
  torch::manual_seed(7);
  {
    const compat::ThreadGenerator own(at::make_generator<at::CPUGeneratorImpl>(1));
    EXPECT_TRUE(torch::rand(3).equal(torch::rand(3, at::make_generator<at::CPUGeneratorImpl>(1))));
  }
  EXPECT_TRUE(torch::rand(3).equal(first));
}

TEST(Compat, AWrappedNumberLeavesTheDtypeAlone) {
  EXPECT_EQ(at::ones({}, at::kHalf).add(compat::wrapped_number(0.5)).scalar_type(), at::kHalf);
}

TEST(Compat, ATangentIsAHiddenGraph) {
  const uint64_t level = torch::autograd::forward_ad::enter_dual_level();
  EXPECT_TRUE(compat::has_hidden_graph(at::_make_dual(torch::ones(1), torch::ones(1), 0)));
  torch::autograd::forward_ad::exit_dual_level(level);
  EXPECT_FALSE(compat::has_hidden_graph(leaf()));
}

TEST(Compat, AnEdgeFromAnAccumulatorLetsInputsNameAnotherLeaf) {
  const at::Tensor unsharded = leaf();
  const at::Tensor handle = leaf();
  const auto edge = compat::add_edge_to_handle(unsharded, handle, "'w'");
  unsharded.sum().backward({}, false, false, at::TensorList(handle));
  EXPECT_TRUE(unsharded.grad().defined());
  EXPECT_FALSE(handle.grad().defined());
  EXPECT_TRUE(throws_with([&] { torch::autograd::grad({unsharded.sum()}, {handle}); }, {"'w'"}));
}

}  // namespace
}  // namespace compat_test

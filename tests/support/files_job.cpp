// Runs, on 2 ranks, what Python has written for C++: exported models and state dicts.
//
// usage: files_job FOLDER
// FOLDER/cases.pt is a list of dicts. Each rank writes a dict for each to FOLDER/results-RANK.pt.

#include "accelerator/accelerator.h"

#include <shardine/shardine.h>

#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/types.h>

#include <fstream>

namespace {

using Dict = c10::impl::GenericDict;
using Model = shardine::Sharded<shardine::ExportedImpl>;

Dict new_dict() { return Dict(c10::StringType::get(), c10::AnyType::get()); }

class Case {
 public:
  Case(const Dict& settings, shardine::Group world)
      : settings_(settings), world_(std::move(world)) {}

  void run(Dict& result) const {
    const auto module = shardine::load_exported(text("path"), {.evaluation = text("evaluation")});
    const Model model = shardine::shard(module, world_, options());
    result.insert("units", model.describe());
    if (has("pretrained")) {
      shardine::load_pretrained(model, text("pretrained"));
    }
    if (has("train")) {
      model.module().train();
    }
    const shardine::Summary before = shardine::summary();
    result.insert("losses", train(model));
    result.insert("received", (shardine::summary() - before).bytes_received);
    if (has("evaluate")) {
      const c10::NoGradGuard no_grad;
      model.module().eval();
      c10::List<std::optional<at::Tensor>> outputs;
      for (const at::Tensor& output : model(inputs_in(settings_.at("evaluate")))) {
        outputs.push_back(output.defined() ? std::optional(output.cpu()) : std::nullopt);
      }
      result.insert("outputs", outputs);
    }
    Dict state = new_dict();
    model.full_tensors(
        [&](const std::string& name, const at::Tensor& full) { state.insert(name, full.cpu()); });
    result.insert("state", state);
    result.insert("parameters", static_cast<int64_t>(model.parameters().size()));
  }

 private:
  [[nodiscard]] bool has(const char* key) const { return settings_.contains(key); }
  [[nodiscard]] std::string text(const char* key) const {
    return has(key) ? settings_.at(key).toStringRef() : "";
  }

  [[nodiscard]] shardine::ShardOptions options() const {
    return {.mp_policy = {.param_dtype = has("bf16") ? std::optional(at::kBFloat16) : std::nullopt},
            .device = has("accelerator") ? at::kPrivateUse1 : at::kCPU,
            .recompute = has("recompute")};
  }

  [[nodiscard]] std::vector<at::Tensor> inputs_in(const c10::IValue& list) const {
    std::vector<at::Tensor> inputs;
    for (const c10::IValue& input : list.toListRef()) {
      inputs.push_back(input.toTensor().to(options().device));
    }
    return inputs;
  }

  /// The batches are by step and rank.
  [[nodiscard]] std::vector<double> train(const Model& model) const {
    std::vector<double> losses;
    shardine::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    const c10::IValue steps = has("batches") ? settings_.at("batches") : std::vector<int64_t>();
    for (const c10::IValue& step : steps.toListRef()) {
      torch::manual_seed((10 * losses.size()) + world_.rank());
      const at::Tensor loss = [&] {
        const shardine::Autocast autocast(at::kCPU, at::kBFloat16, has("autocast"));
        return model(inputs_in(step.toListRef()[world_.rank()]))[0].to(at::kFloat).square().mean();
      }();
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
      losses.push_back(loss.item<double>());
    }
    return losses;
  }

  Dict settings_;
  shardine::Group world_;
};

}  // namespace

int main(int /*argc*/, char** argv) {
  return shardine::launch({.ranks = 2}, [&](const shardine::Group& world) {
    simulated_install();
    simulated_offer_backend(true);
    const std::filesystem::path folder = argv[1];
    std::ifstream file(folder / "cases.pt", std::ios::binary);
    const c10::IValue cases = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
    c10::impl::GenericList results(c10::AnyType::get());
    for (const c10::IValue& settings : cases.toListRef()) {
      Dict result = new_dict();
      try {
        Case(settings.toGenericDict(), world).run(result);
      } catch (const std::exception& error) {
        result.insert("error", error.what());
      }
      results.push_back(result);
    }
    const std::vector<char> bytes = torch::jit::pickle_save(results);
    std::ofstream(folder / c10::str("results-", world.rank(), ".pt"), std::ios::binary)
        .write(bytes.data(), std::ssize(bytes));
  });
}

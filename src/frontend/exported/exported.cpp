#include <shardine/exported.h>

#include "checkpoint/store/files.h"
#include "device/memory.h"
#include "frontend/exported/graph_reader.h"
#include "frontend/exported/program.h"

#include <shardine/error.h>

namespace shardine {
namespace detail {
namespace {

Graph graph_in(const Path& given) {
  const Path path = expanded(given);
  store_of(path);  // which refuses a URL
  const c10::Storage bytes = File::open(path).map();
  Graph graph = about(path, [&] { return read_graph(Archive(bytes)); });
  // These stay as they are when the model is sharded, and must not keep the file mapped.
  const PlainTensorScope plain;
  for (const Weight& weight : graph.weights) {
    if (weight.kind != Weight::Kind::kParameter && !weight.tensor.is_meta()) {
      weight.tensor.set_data(weight.tensor.clone());
    }
  }
  return graph;
}

/// The graph of eval mode gets the parameters and buffers of the other.
void share_weights(Graph& evaluation, const Graph& training) {
  std::map<std::string_view, const Weight*> by_name;
  for (const Weight& weight : training.weights) {
    if (weight.kind != Weight::Kind::kConstant) {
      by_name[weight.name] = &weight;
    }
  }
  for (Weight& weight : evaluation.weights) {
    const auto found = by_name.find(weight.name);
    if (found != by_name.end() && found->second->tensor.sizes() == weight.tensor.sizes()) {
      weight.kind = found->second->kind;
      weight.tensor = found->second->tensor;
    } else if (weight.kind != Weight::Kind::kConstant) {
      throw Fault("the model that is trained has no ", in_quotes(weight.name), " of shape ",
                  weight.tensor.sizes(), ". Export the same model twice");
    }
  }
}

}  // namespace
}  // namespace detail

ExportedImpl::ExportedImpl(const std::filesystem::path& path, const ExportedOptions& options)
    : Module("Exported") {
  using namespace detail;  // NOLINT(*-using-namespace)
  as_error("load", [&] {
    Graph graph = graph_in(path);
    const ModuleTree tree = about(path, [&] { return build_modules(graph, *this); });
    if (!options.evaluation.empty()) {
      Graph other = graph_in(options.evaluation);
      about(options.evaluation, [&] { share_weights(other, graph); });
      evaluation_ = std::make_shared<ExportedProgram>(std::move(other), tree);
    }
    Module::train(!graph.is_in_eval_mode);
    training_ = std::make_shared<ExportedProgram>(std::move(graph), tree);
  });
}

std::vector<at::Tensor> ExportedImpl::forward(const std::vector<at::Tensor>& inputs) {
  if (evaluation_ && !is_training()) {
    return evaluation_->run(inputs, {});
  }
  if (!training_->graph().is_in_eval_mode) {
    return training_->run(inputs, training_->evaluating_nodes(is_training()));
  }
  if (is_training()) {
    throw Error(detail::error_text(
        "forward", "this model was exported in eval mode, so its dropout is off for good. Call ",
        "train() before the export. To train without dropout, set its rate to 0 there."));
  }
  return training_->run(inputs, {});
}

at::Tensor ExportedImpl::forward(const at::Tensor& input) {
  const std::vector<at::Tensor> outputs = forward(std::vector{input});
  if (outputs.size() != 1) {
    throw std::invalid_argument(
        detail::error_text("forward", "the exported model returns ", outputs.size(),
                           " tensors. Pass it a vector of its inputs, and it returns a vector."));
  }
  return outputs[0];
}

Exported load_exported(const std::filesystem::path& path, const ExportedOptions& options) {
  return Exported(path, options);  // NOLINT(*-braced-init-list): g++ takes it for explicit
}

}  // namespace shardine

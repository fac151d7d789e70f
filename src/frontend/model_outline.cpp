#include "frontend/model_outline.h"

#include "comm/exchanges.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "engine/parameter/parameter.h"

#include <algorithm>
#include <unordered_map>

namespace shardine::detail {
namespace {

[[noreturn]] void refuse_parameter(const std::string& name, const auto&... why) {
  throw std::invalid_argument(error_text("shard", "'", name, "' ", why...));
}

void check_new_parameter(const ParameterOutline& parameter) {
  const at::Tensor& tensor = parameter.tensor;
  check_shardable(parameter.name, tensor);
  if (!is_on_default_device(tensor, parameter.policy.device) && !tensor.is_meta() &&
      tensor.device() != parameter.policy.device) {
    refuse_parameter(parameter.name, "is on ", tensor.device(), ", but the model is to compute on ",
                     parameter.policy.device,
                     ". Name its device in the options or the mesh, or move it to the CPU.");
  }
  if (!tensor.is_leaf()) {
    refuse_parameter(parameter.name, "is the result of an operation. Register a leaf tensor.");
  }
  if (!is_wrapper(tensor) && is_locked(tensor)) {
    refuse_parameter(parameter.name, "is sharded already. Shard a module once.");
  }
}

void check_ties(const std::vector<ParameterOutline>& parameters) {
  std::unordered_map<const c10::TensorImpl*, const Policy*> first_policies;
  for (const auto& [name, tensor, policy, earlier] : parameters) {
    const Policy*& first = first_policies[tensor.unsafeGetTensorImpl()];
    if (first == nullptr) {
      first = earlier ? &earlier->policy : &policy;
    }
    if (!first->treats_weights_as(policy)) {
      refuse_parameter(name, "is tied to a weight of a unit with another strategy, mesh, ",
                       "precision or offload. Give both units the same, or make them one unit.");
    }
  }
}

/// Two parameters in one memory are tied in a way that sharding would undo.
void check_distinct_memory(const std::vector<ParameterOutline>& parameters) {
  std::unordered_map<const void*, std::vector<std::pair<const ParameterOutline*, Origin>>> seen;
  for (const ParameterOutline& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor;
    const std::optional<Origin> origin =
        parameter.earlier ? parameter.earlier->origin : Origin(tensor);
    if (!origin || origin->address() == nullptr) {
      continue;
    }
    auto& at_address = seen[origin->address()];
    for (const auto& [other, other_origin] : at_address) {
      if (origin->is_same_memory(other_origin) && !other->tensor.is_same(tensor) &&
          (other->tensor.requires_grad() || tensor.requires_grad())) {
        refuse_parameter(other->name, "and '", parameter.name,
                         "' are two parameters in one memory. To tie them, use the same parameter ",
                         "in both places; else clone one.");
      }
    }
    at_address.emplace_back(&parameter, *origin);
  }
}

/// What a rank tells the others of its model. Each text has a line for each fact.
struct ModelSummary {
  std::string options = {};
  std::string tensors = {};
  std::string overrides = {};  ///< the options of parameters whose policy is not the model's
  bool has_meta = false;
  static auto fields(auto& self) {
    return std::tie(self.options, self.tensors, self.overrides, self.has_meta);
  }
};

ModelSummary summarize_model(const ModelOutline& model) {
  ModelSummary summary{.options = model.policy.text()};
  const auto add = [&](const std::string& name, const at::Tensor& tensor) {
    summary.tensors +=
        c10::str("'", name, "' as ", describe(tensor.sizes(), tensor.scalar_type()), "\n");
    summary.has_meta = summary.has_meta || tensor.is_meta();
  };
  for (const auto& [name, tensor, policy, earlier] : model.parameters) {
    if (earlier) {
      continue;
    }
    add(name, tensor);
    if (const std::string text = policy.text(); text != summary.options) {
      summary.overrides += c10::str("a policy for '", name, "'\n", text);
    }
  }
  for (const auto& [name, buffer] : model.buffers) {
    add(name, buffer);
  }
  return summary;
}

void check_same_summaries(Communicator& communicator, const std::vector<ModelSummary>& summaries) {
  const auto compare = [&](std::string ModelSummary::* text, const char* what, const char* remedy) {
    std::vector<std::string> texts(summaries.size());
    std::ranges::transform(summaries, texts.begin(), text);
    if (const Difference difference = first_difference(texts); difference.rank != 0) {
      const auto or_nothing = [](const std::string& line) {
        return line.empty() ? "nothing more" : line;
      };
      communicator.refuse(error_text("shard", what, ": rank 0 has ", or_nothing(difference.first),
                                     " where rank ", difference.rank, " has ",
                                     or_nothing(difference.theirs), ". ", remedy));
    }
  };
  const auto compare_options = [&](std::string ModelSummary::* text) {
    compare(text, "the ranks passed different options", "Pass the same on every rank.");
  };
  compare_options(&ModelSummary::options);
  compare(&ModelSummary::tensors, "the ranks built different models",
          "Build the same model on every rank.");
  compare_options(&ModelSummary::overrides);
}

}  // namespace

const Site& sharding_site() {
  static const Site site{"shard", "the sharding of a model", {}, Site::Kind::kIndependent};
  return site;
}

void refuse_recompute_without_units() {
  throw std::invalid_argument(error_text(
      "shard", "recompute applies to the units below the root, and this model has none. ",
      "Make a unit of each block first."));
}

bool is_on_default_device(const at::Tensor& tensor, at::Device computing) {
  return tensor.is_cpu() || tensor.device() == at::Device(computing.type(), 0);
}

Origin::Origin(const at::Tensor& tensor)
    : address_(tensor.is_meta() || tensor.numel() == 0 || is_wrapper(tensor)
                   ? nullptr
                   : tensor.const_data_ptr()),
      storage_(tensor.storage().getWeakStorageImpl()) {}

bool Origin::is_same_memory(const Origin& other) const {
  return address_ == other.address_ &&
         (storage_ == other.storage_ || (!storage_.expired() && !other.storage_.expired()));
}

bool check_model(const ModelOutline& model) {
  Communicator& communicator = model.group.communicator();
  ModelSummary own;
  communicator.prepare(sharding_site(), [&] {
    for (const ParameterOutline& parameter : model.parameters) {
      if (!parameter.earlier) {
        check_new_parameter(parameter);
      }
    }
    check_ties(model.parameters);
    check_distinct_memory(model.parameters);
    own = summarize_model(model);
  });
  const std::vector<ModelSummary> summaries = communicator.agree(sharding_site(), own);
  check_same_summaries(communicator, summaries);
  return std::ranges::any_of(summaries, &ModelSummary::has_meta);
}

}  // namespace shardine::detail

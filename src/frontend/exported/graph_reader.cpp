#include "frontend/exported/graph_reader.h"

#include "base/text.h"
#include "device/memory.h"
#include "frontend/exported/modes.h"
#include "frontend/exported/node_reader.h"
#include "frontend/exported/schema.h"

#include <ATen/ops/empty_strided.h>

namespace shardine::detail {
namespace {

Json json_in(const Archive& archive, const std::string& record) {
  const std::string_view text = archive.record(record);
  if (std::ssize(text) > kLongestGraph) {
    throw Fault(in_quotes(record), " has more bytes than the limit of ", kLongestGraph);
  }
  return parse_json(text);
}

Json program_in(const Archive& archive) {
  if (!archive.has("archive_format") || archive.record("archive_format") != "pt2") {
    throw Fault(archive.has("data.pkl") ? "it is a file of torch.save or of TorchScript, and not"
                                        : "it is not a file",
                " of torch.export.save");
  }
  if (const std::string_view version = archive.record("archive_version"); version != "0") {
    throw Fault("its archive has version ", in_quotes(version), ", and only version 0 is read");
  }
  if (!archive.has("models/model.json")) {
    throw Fault("it has no graph named 'model'. A package of AOTInductor cannot be trained");
  }
  Json program = json_in(archive, "models/model.json");
  const Json& version = object_at(program, "schema_version");
  if (count_at(version, "major") != kSchemaMajor) {
    throw Fault("its schema has version ", count_at(version, "major"), ".",
                count_at(version, "minor"), ", and only ", kSchemaMajor,
                ".x is read. Export it with the torch that this program is built with");
  }
  return program;
}

/// The tensors of an archive, by name. Names of the same memory get one tensor.
class Payloads {
 public:
  explicit Payloads(const Archive& archive) : archive_(archive) {
    for (const std::string kind : {"weights", "constants"}) {
      const std::string folder = c10::str("data/", kind, "/");
      const Json config = json_in(archive, c10::str(folder, "model_", kind, "_config.json"));
      for (const auto& entry : object_at(config, "config").items()) {
        entries_.try_emplace(entry.key(), folder, entry.value());
      }
    }
  }

  at::Tensor tensor(const std::string& name) {
    try {
      return read(name);
    } catch (const Fault& fault) {
      throw Fault("the weight ", in_quotes(name), " cannot be read: ", fault.what());
    }
  }

 private:
  at::Tensor read(const std::string& name) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) {
      throw Fault("the archive does not list it");
    }
    const auto& [folder, entry] = found->second;
    if (entry.at("use_pickle").get<bool>()) {
      throw Fault(
          "it is pickled, as a tensor subclass is, and no pickle is run. Export plain tensors");
    }
    const Json& meta = object_at(entry, "tensor_meta");
    const StoredView view = view_in(meta);
    const std::string record = folder + string_at(entry, "path_name");
    const PlainTensorScope plain;
    at::Tensor tensor;
    if (view.checked_bytes() == 0 || archive_.record(record).empty()) {
      // All of these share one record, tied or not.
      tensor = at::empty_strided(
          view.sizes, view.strides,
          at::dtype(view.dtype).device(view.checked_bytes() == 0 ? at::kCPU : at::kMeta));
    } else if (tensor = read_[{record, view}]; !tensor.defined()) {
      tensor = read_[{record, view}] = archive_.tensor(record, view);
    }
    return tensor.set_requires_grad(entry.at("is_param").get<bool>() &&
                                    meta.at("requires_grad").get<bool>());
  }

  const Archive& archive_;
  std::map<std::string, std::pair<std::string, Json>> entries_;
  std::map<std::pair<std::string, StoredView>, at::Tensor> read_;
};

/// The device of the first tensor that the graph is given.
c10::DeviceType exported_device(const Json& graph) {
  for (const Json& input : array_at(graph, "inputs")) {
    if (input.contains("as_tensor")) {
      const std::string& name = string_at(input["as_tensor"], "name");
      return device_in(graph.at("tensor_values").at(name).at("device")).type();
    }
  }
  return c10::kCPU;
}

class GraphReader {
 public:
  explicit GraphReader(const Archive& archive)
      : program_(program_in(archive)), payloads_(archive) {}

  Graph read() && {
    const Json& signature = program_.at("graph_module").at("signature");
    for (const Json& spec : array_at(signature, "input_specs")) {
      add_input(Choice(spec));
    }
    graph_.check_inputs = InputCheck(program_, input_names_);
    nodes_.add_nodes(scope_, {});
    for (const Json& spec : array_at(signature, "output_specs")) {
      add_output(Choice(spec));
    }
    note_modes(graph_);
    note_last_uses();
    return std::move(graph_);
  }

 private:
  void add_weight(const Json& spec, const char* key, Weight::Kind kind, ValueFacts::Source source) {
    const std::string& name = string_at(spec, key);
    check_module_path(name);
    const Slot slot = nodes_.define(scope_, string_at(spec.at("arg"), "name"), source);
    graph_.values[slot].weight = graph_.values[slot].viewed_weight = graph_.weights.size();
    graph_.weights.push_back({name, kind, payloads_.tensor(name), slot});
    if (kind == Weight::Kind::kConstant && graph_.weights.back().tensor.is_meta()) {
      throw Fault(in_quotes(name), " was exported on the meta device, and is in no state dict ",
                  "that could fill it. Give it values before the export");
    }
  }

  void add_input(const Choice& spec) {
    using enum ValueFacts::Source;
    if (spec.kind == "parameter") {
      add_weight(spec.value, "parameter_name", Weight::Kind::kParameter, kParameter);
    } else if (spec.kind == "buffer") {
      const bool is_saved = spec.value.at("persistent").get<bool>();
      add_weight(spec.value, "buffer_name",
                 is_saved ? Weight::Kind::kBuffer : Weight::Kind::kConstant,
                 is_saved ? kBuffer : kTable);
    } else if (spec.kind == "tensor_constant") {
      add_weight(spec.value, "tensor_constant_name", Weight::Kind::kConstant, kTable);
    } else if (spec.kind == "user_input" && spec.value.at("arg").contains("as_tensor")) {
      input_names_.push_back(string_at(spec.value["arg"]["as_tensor"], "name"));
      const Slot slot =
          graph_.inputs.emplace_back(nodes_.define(scope_, input_names_.back(), kTable));
      if (c10::isFloatingType(graph_.values[slot].dtype.value_or(c10::kLong))) {
        graph_.values[slot].source = kData;
      }
    } else if (spec.kind != "constant_input") {
      throw Fault(
          "it has an input of the kind ",
          in_quotes(spec.kind == "user_input" ? Choice(spec.value.at("arg")).kind : spec.kind),
          ", and only tensors are supported");
    }
  }

  void add_output(const Choice& spec) {
    const Json& argument = spec.value.at("arg");
    if (spec.kind == "user_output") {
      graph_.outputs.push_back(nodes_.operand(scope_, argument, c10::TensorType::get()));
      if (const Operand& output = graph_.outputs.back();
          output.kind != Operand::Kind::kValue &&
          (output.kind != Operand::Kind::kConstant ||
           !(output.constant.isTensor() || output.constant.isNone()))) {
        throw Fault("it has an output of the kind ", in_quotes(Choice(argument).kind),
                    ". Return tensors");
      }
      return;
    }
    // After `run_decompositions`, a graph returns the new values of buffers.
    const auto buffer =
        std::ranges::find(graph_.weights, spec.value.value("buffer_name", ""), &Weight::name);
    if (spec.kind != "buffer_mutation" || buffer == graph_.weights.end()) {
      throw Fault("it has an output of the kind ", in_quotes(spec.kind),
                  ", which is not supported. ", "Save what torch.export.export returns");
    }
    nodes_.add_copy(buffer->slot, scope_.slot_of(string_at(argument, "name")));
  }

  void note_last_uses() {
    std::vector<bool> is_needed(graph_.values.size());
    for (const Operand& output : graph_.outputs) {
      output.for_each_slot([&](Slot slot) { is_needed[slot] = true; });
    }
    for (size_t left = graph_.nodes.size(); left > 0; --left) {
      GraphNode& node = graph_.nodes[left - 1];
      const auto note = [&](Slot slot) {
        if (!is_needed[slot]) {
          is_needed[slot] = true;
          node.last_uses.push_back(slot);
        }
      };
      for (const std::vector<Slot>& result : node.results) {
        std::ranges::for_each(result, note);
      }
      for (const Operand& operand : node.operands) {
        operand.for_each_slot(note);
      }
    }
  }

  Json program_;
  Payloads payloads_;
  Graph graph_;
  Scope scope_{.graph = program_.at("graph_module").at("graph")};
  NodeReader nodes_{graph_, exported_device(scope_.graph)};
  std::vector<std::string> input_names_;
};

}  // namespace

Graph read_graph(const Archive& archive) {
  try {
    return GraphReader(archive).read();
  } catch (const Json::exception& error) {
    throw Fault("its graph is damaged (", summary_of(error).substr(0, 200), ")");
  } catch (const c10::Error& error) {
    throw Fault("its graph is damaged (", summary_of(error).substr(0, 200), ")");
  }
}

}  // namespace shardine::detail

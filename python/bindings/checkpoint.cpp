#include "bindings.h"
#include "checkpoint/load.h"
#include "checkpoint/pending_save.h"
#include "checkpoint/reading/held_checkpoint.h"
#include "checkpoint/reading/report.h"
#include "checkpoint/save.h"
#include "checkpoint/store/commit.h"
#include "checkpoint/store/leftovers.h"
#include "checkpoint/weights/export.h"
#include "checkpoint/weights/shared_folder_writer.h"
#include "optim/state.h"
#include "sharding/shard_spec.h"

#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>

namespace shardine::python {
namespace {

using detail::Item;
using detail::Json;
using detail::Loaded;
using detail::LoadTransaction;
using detail::OptimizerState;
using Items = std::function<std::vector<Item>()>;

Item new_item(std::string name, std::string kind, std::string type, const std::string& value,
              std::vector<Shard> tensors, std::map<std::string, std::string> attachments) {
  return {std::move(name),           std::move(kind),    std::move(type),
          detail::parse_json(value), std::move(tensors), std::move(attachments)};
}

Item new_optimizer_item(std::string name, std::string type, OptimizerState optimizer,
                        std::vector<Shard> tensors) {
  return {.name = std::move(name),
          .kind = detail::kinds::kOptimizer,
          .type = std::move(type),
          .tensors = std::move(tensors),
          .optimizer = std::move(optimizer)};
}

OptimizerState new_optimizer_state(std::vector<int64_t> group_sizes, const std::string& options,
                                   const std::string& states,
                                   decltype(OptimizerState::local_names) local_names) {
  return {std::move(group_sizes), detail::parse_json(options),  detail::parse_json(states),
          std::move(local_names), detail::scalar_state_names(), detail::factor_state_names()};
}

/// The transaction goes by pointer, or Python would get a copy of it.
detail::LoadTarget new_load_target(Item item,
                                   std::function<void(Loaded, LoadTransaction*)> prepare) {
  return {std::move(item),
          [prepare = std::move(prepare)](Loaded loaded, LoadTransaction& transaction) {
            prepare(std::move(loaded), &transaction);
          }};
}

/// A path in a report need not be UTF-8.
std::string report_text(const Json& report) {
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// A checkpoint of another format: the JSON of its items, an example of each of its tensors, and
/// what reads a box (key, offsets, sizes).
using ForeignBox = std::tuple<std::string, std::vector<int64_t>, std::vector<int64_t>>;
using Foreign = std::tuple<std::string, std::map<std::string, at::Tensor>,
                           std::function<std::vector<at::Tensor>(std::vector<ForeignBox>)>>;

detail::Source foreign_source(const std::string& path, Foreign foreign) {
  auto& [items, tensors, read_boxes] = foreign;
  detail::Manifest manifest;
  const Json parsed = detail::parse_json(items);
  for (const auto& item : parsed.items()) {
    manifest.items[item.key()] = {item.value().at("kind"), item.value().at("type"),
                                  item.value().at("value")};
  }
  for (const auto& [key, tensor] : tensors) {
    manifest.tensors[key].type = {tensor.scalar_type(), tensor.sizes().vec()};
  }
  return {path, std::move(manifest), [read_boxes = std::move(read_boxes)](const auto& requests) {
            std::vector<ForeignBox> boxes;
            boxes.reserve(requests.size());
            for (const auto& [key, box] : requests) {
              boxes.emplace_back(key, box.offsets, box.sizes);
            }
            return read_boxes(std::move(boxes));
          }};
}

void bind_state(py::module_& module) {
  py::class_<Shard>(module, "Shard")
      .def(py::init<const at::Tensor&>())
      .def(py::init<at::Tensor, const detail::ShardSpec&, Group>())
      .def("whole", &Shard::whole, WithoutGil());
  py::class_<OptimizerState>(module, "OptimizerState")
      .def(py::init(&new_optimizer_state))
      .def_property_readonly("options",
                             [](const OptimizerState& self) { return self.options.dump(); })
      .def_property_readonly("states",
                             [](const OptimizerState& self) { return self.states.dump(); })
      .def_readonly("local_names", &OptimizerState::local_names)
      .def_readonly("has_saved_dtype", &OptimizerState::has_saved_dtype);
  py::class_<detail::ByteProgress>(module, "ByteProgress")
      .def(py::init<std::string, int64_t, bool>())
      .def("advance", &detail::ByteProgress::advance);
  py::class_<Item>(module, "Item").def(py::init(&new_item)).def(py::init(&new_optimizer_item));
  py::class_<detail::LoadTarget>(module, "LoadTarget").def(py::init(&new_load_target));
  py::class_<LoadTransaction>(module, "LoadTransaction")
      .def("on_commit", &LoadTransaction::on_commit)
      .def("on_undo", &LoadTransaction::on_undo);
  py::class_<Loaded>(module, "Loaded")
      .def_property_readonly("value", [](const Loaded& self) { return self.value.dump(); })
      .def_readonly("optimizer", &Loaded::optimizer)
      .def("take_tensors", [](Loaded& self) {
        std::vector<std::pair<at::Tensor, std::optional<size_t>>> tensors;
        tensors.reserve(self.tensors.size());
        for (auto& [rows, like] : self.tensors) {
          tensors.emplace_back(std::move(rows), like);
        }
        return tensors;
      });
  py::class_<detail::PendingSave, std::shared_ptr<detail::PendingSave>>(module, "PendingSave")
      .def("is_done", &detail::PendingSave::is_done)
      .def("wait", &detail::PendingSave::wait, WithoutGil())
      .def_static("has_last_failed", &detail::PendingSave::has_last_failed, WithoutGil());
}

void bind_collectives(py::module_& module) {
  module.def(
      "save",
      [](const Group& group, const std::string& path, const Items& items,
         std::optional<int64_t> keep) { detail::save_items({group, path, items, keep}); },
      WithoutGil());
  module.def(
      "async_save",
      [](const Group& group, const std::string& path, const Items& items,
         std::optional<int64_t> keep, const std::function<Group()>& connect_twin) {
        return detail::start_saving_items({group, path, items, keep}, connect_twin);
      },
      WithoutGil());
  module.def(
      "load",
      [](const Group& group, const std::string& path,
         const decltype(detail::LoadRequest::targets)& targets, bool strict,
         std::optional<bool> random_state, const std::function<std::optional<Foreign>()>& foreign) {
        detail::LoadRequest request{group, path, targets, strict, random_state};
        request.open_foreign = [&]() -> std::optional<detail::Source> {
          std::optional<Foreign> found = foreign();
          return found ? std::optional(foreign_source(path, std::move(*found))) : std::nullopt;
        };
        auto [missing, unexpected] = detail::load_items(request);
        return std::pair(std::move(missing), std::move(unexpected));
      },
      WithoutGil());
  module.def(
      "export",
      [](const Group& group, const std::string& folder, const std::function<Item()>& model,
         int64_t max_file_bytes, const detail::LateValues& late_values) {
        detail::export_item(group, folder, model, {.max_file_bytes = max_file_bytes}, late_values);
      },
      WithoutGil());
}

void bind_folder_writer(py::module_& module) {
  using detail::SharedFolderWriter;
  py::class_<SharedFolderWriter>(module, "FolderWriter")
      .def(py::init<const Group&, std::string, std::string, detail::Patterns,
                    std::optional<std::string>>(),
           WithoutGil())
      .def_property_readonly(
          "path", [](const SharedFolderWriter& self) { return py::bytes(self.path().string()); })
      .def("commit", &SharedFolderWriter::commit, WithoutGil())
      .def("fail", &SharedFolderWriter::fail, WithoutGil());
}

void bind_commands(py::module_& module) {
  module.def("latest_checkpoint", [](const std::string& folder) {
    torch::PyWarningHandler warnings;  // so that its warning is Python's
    const auto found = detail::as_error("latest", [&] {
      const py::gil_scoped_release released;
      return detail::find_and_hold_latest(folder);
    });
    return found ? std::optional(std::pair(py::bytes(found->path.string()), found->saved_at))
                 : std::nullopt;
  });
  module.def("absolute_path", [](const std::string& path, const std::string& operation) {
    return py::bytes(
        detail::as_error(operation.c_str(), [&] { return detail::absolute_path(path).string(); }));
  });
  module.def(
      "finish_killed_writes",
      [](const std::string& folder) { detail::finish_killed_writes(folder); }, WithoutGil());
  module.def("tensor_type", [](c10::ScalarType dtype, std::vector<int64_t> shape) {
    return detail::TensorType{dtype, std::move(shape)}.json().dump();
  });
  module.def("checkpoint_file_patterns", &detail::checkpoint_file_patterns);
  module.def("is_leftover", [](const std::string& path) {
    return detail::as_error("latest", [&] {
      const detail::Path own = detail::expanded(path);
      return detail::is_leftover(detail::store_of(own), own);
    });
  });
  module.def("has_checkpoint", [](const std::string& path) {
    return detail::as_error("load", [&] { return detail::has_checkpoint(path); });
  });
  module.def("remove_checkpoint", [](const std::string& path) {
    detail::as_error("remove", [&] { detail::remove_checkpoint(path); });
  });
  module.def("inspect_checkpoint", [](const std::string& path) {
    return detail::as_error("inspect",
                            [&] { return report_text(detail::inspect_checkpoint(path)); });
  });
  module.def(
      "verify_checkpoint",
      [](const std::string& path, const detail::OnBytes& progress) {
        return detail::as_error(
            "verify", [&] { return report_text(detail::verify_checkpoint(path, progress)); });
      },
      WithoutGil());
  module.def(
      "export_checkpoint",
      [](const std::string& path, const std::string& name, const std::string& folder,
         int64_t max_file_bytes, const detail::OnBytes& progress) {
        detail::as_error(
            "export", [&] { detail::export_stored(path, name, folder, max_file_bytes, progress); });
      },
      WithoutGil());
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  bind_remote_store(module);
  bind_state(module);
  bind_collectives(module);
  bind_folder_writer(module);
  bind_commands(module);
}

}  // namespace shardine::python

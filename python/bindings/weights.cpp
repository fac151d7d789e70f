#include "bindings.h"
#include "checkpoint/load.h"
#include "checkpoint/weights/mapped_weights.h"
#include "device/host_memory.h"

#include <pybind11/functional.h>

namespace shardine::python {

void bind_weights(py::module_& module) {
  using detail::LoadRequest;
  using detail::MappedRequest;
  using detail::ModelFit;
  using Names = std::vector<std::string>;
  py::class_<ModelFit>(module, "ModelFit").def(py::init<Names, Names, Names, bool>());
  module.def("prefer_huge_pages", [](const at::Tensor& fresh) {
    if (fresh.is_cpu()) {
      detail::prefer_huge_pages(fresh.mutable_data_ptr(), static_cast<int64_t>(fresh.nbytes()));
    }
  });
  module.def("is_widened", &detail::is_widened);
  module.def("weight_for",
             [](const at::Tensor& saved, c10::ScalarType dtype,
                const std::vector<int64_t>& shape) -> std::optional<at::Tensor> {
               const detail::TensorType own{dtype, shape};
               if (!detail::can_fill({saved.scalar_type(), saved.sizes().vec()}, own)) {
                 return std::nullopt;
               }
               return detail::with_dimensions_of(saved, own);
             });
  module.def(
      "keys_of_weights",
      [](const Group& group, const std::string& path) {
        return detail::keys_of_weights(group, path);
      },
      WithoutGil());
  module.def(
      "load_weights",
      [](const Group& group, const std::string& path, const decltype(LoadRequest::targets)& targets,
         bool strict, const detail::Rename& rename,
         const decltype(LoadRequest::may_lack)& may_lack) {
        auto [missing, unexpected] =
            detail::load_items({group, path, targets, strict, false, rename, may_lack});
        return std::pair(std::move(missing), std::move(unexpected));
      },
      WithoutGil());
  module.def(
      "load_mapped",
      [](const Group& group, const std::string& path, const Names& files,
         const decltype(MappedRequest::fill)& fill, bool strict, const detail::Rename& rename,
         const decltype(MappedRequest::may_lack)& may_lack) {
        detail::load_mapped(
            {group, path, {files.begin(), files.end()}, fill, strict, rename, may_lack});
      },
      WithoutGil());
}

}  // namespace shardine::python

#include "checkpoint/generators.h"

#include "checkpoint/format/values.h"
#include "device/streams.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <mutex>

namespace shardine::detail {
namespace {

void each_generator(const std::vector<Item>& items, const auto& visit) {
  at::Device accelerator = accelerator_in_use();
  for (const Item& item : items) {
    for (const Shard& shard : item.tensors) {
      const at::Tensor& local = shard.local();
      accelerator = local.is_cpu() || local.is_meta() ? accelerator : local.device();
    }
  }
  for (const at::Device device : {at::Device(at::kCPU), accelerator}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    visit(c10::DeviceTypeName(device.type(), /*lower_case=*/true), generator);
    if (accelerator.is_cpu()) {
      break;
    }
  }
}

void set_state(at::Generator generator, const std::string& name, const Loaded& loaded) {
  const auto found = loaded.value.find(name);
  if (found != loaded.value.end() && tensor_in(*found) != nullptr) {
    generator.set_state(loaded.tensor(*found));
  }
}

bool is_generator_state(const Json& value, const Manifest& manifest) {
  if (const Json* key = tensor_in(value)) {
    static const TensorType of_cpu =
        full_type(at::make_generator<at::CPUGeneratorImpl>().get_state());
    // A GPU's generator is Philox, whose state is a seed and an offset.
    static const TensorType of_gpu{.dtype = c10::kByte, .shape = {2 * sizeof(int64_t)}};
    const TensorType& type = manifest.tensors.at(key->get<std::string>()).type;
    return type == of_cpu || type == of_gpu;
  }
  if (value.is_object()) {
    return value.contains("bit_generator");
  }
  // The tuples of NumPy's `get_state()`, and of Python's `getstate()` with the twister's words.
  constexpr size_t kWords = 625;
  return (value.size() == 5 && value[0] == "MT19937") ||
         (value.size() == 3 && value[0] == 3 && untagged(value[1]).size() == kWords);
}

void add_generator_states(const Json& value, const Manifest& manifest, Json& states) {
  if (!value.is_structured()) {
    return;
  }
  if (is_generator_state(value, manifest)) {
    states.push_back(value);
    return;
  }
  for (const Json& member : value) {
    add_generator_states(member, manifest, states);
  }
}

}  // namespace

Json generator_states_in(const Json& value, const Manifest& manifest) {
  Json states = Json::array();
  add_generator_states(value, manifest, states);
  return states;
}

Item generators_item(const std::vector<Item>& items) {
  Item item{.name = "$random", .kind = kinds::kRandom};
  each_generator(items, [&](const std::string& name, const at::Generator& generator) {
    item.value[name] = item.add(generator.get_state());
  });
  return item;
}

void check_generators(const std::vector<Item>& items, const Loaded& loaded) {
  each_generator(items, [&](const std::string& name, const at::Generator& generator) {
    set_state(generator.clone(), name, loaded);
  });
}

void restore_generators(const std::vector<Item>& items, const Loaded& loaded) {
  each_generator(items, [&](const std::string& name, const at::Generator& generator) {
    set_state(generator, name, loaded);
  });
}

}  // namespace shardine::detail

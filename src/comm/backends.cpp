#include "comm/backends.h"

#include "base/environment.h"
#include "comm/c10d/process_group_backend.h"
#include "comm/monitor.h"
#include "comm/send_backend.h"
#include "comm/through_host.h"
#include "compat/gloo_backend.h"
#include "compat/process_group.h"
#include "device/plugin.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <numeric>

namespace shardine::detail {
namespace {

using Form = Collectives::Form;

std::map<c10::DeviceType, BackendFactory>& plugin_factories() {
  static std::map<c10::DeviceType, BackendFactory> factories;
  return factories;
}

BackendFactory plugin_factory(c10::DeviceType type) {
  if (type == c10::kCPU) {
    return nullptr;
  }
  load_plugin(type);
  const auto found = plugin_factories().find(type);
  return found != plugin_factories().end() ? found->second : nullptr;
}

std::optional<Form> form_from_environment(const Site& site) {
  const std::optional<std::string> name = environment("SHARDINE_COLLECTIVES");
  if (name && name != "native" && name != "ordered") {
    throw Error(error_text(site.operation, "SHARDINE_COLLECTIVES must be native or ordered, got '",
                           *name, "'."));
  }
  return name ? std::optional(name == "native" ? Form::kNative : Form::kOrdered) : std::nullopt;
}

const char* name_of_form(Form form) { return form == Form::kNative ? "native" : "ordered"; }

}  // namespace

struct Backends::Settings {
  std::optional<Form> form = {};
  bool goes_through_host = false;
  bool has_plugin = false;

  [[nodiscard]] std::string text() const {
    return c10::str("SHARDINE_COLLECTIVES ", form ? name_of_form(*form) : "unset",
                    "\nSHARDINE_THROUGH_HOST ", goes_through_host ? "on" : "off", "\n",
                    has_plugin ? "a" : "no", " plugin for the device\n");
  }
};

struct Backends::Loan {
  std::vector<int> ranks;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
};

void register_backend(c10::DeviceType type, BackendFactory factory) {
  plugin_factories()[type] = std::move(factory);
}

Backends::Backends(Communicator& communicator) : communicator_(communicator) {}

Backends::~Backends() = default;

void Backends::use_store(c10::intrusive_ptr<c10d::Store> store, bool is_on_one_host) {
  store_ = std::move(store);
  is_on_one_host_ = is_on_one_host;
}

void Backends::lend(std::vector<int> ranks, c10::intrusive_ptr<c10d::ProcessGroup> group) {
  if (const auto latest = std::ranges::find(loans_, ranks, &Loan::ranks);
      latest != loans_.end() && latest->group == group) {
    return;
  }
  std::erase_if(loans_, [&](const Loan& loan) { return loan.group == group; });
  std::erase_if(chosen_, [&](const auto& entry) { return entry.first.first == ranks; });
  loans_.insert(loans_.begin(), {.ranks = std::move(ranks), .group = std::move(group)});
}

void Backends::prepare(const Site& site, at::Device device) {
  if (settings_.contains(device.type()) && (device.is_cpu() || device == accelerator_)) {
    return;
  }
  Settings own;
  communicator_.prepare(site, [&] {
    if (!device.is_cpu() && accelerator_ && communicator_.size() > 1) {
      throw Error(error_text(site.operation, "rank ", communicator_.rank(), " has used ",
                             *accelerator_, " and now ", device,
                             " in one group. Give each rank one accelerator."));
    }
    own = {.form = form_from_environment(site),
           .goes_through_host =
               !device.is_cpu() && environment("SHARDINE_THROUGH_HOST").value_or("0") != "0",
           .has_plugin = communicator_.size() > 1 && plugin_factory(device.type())};
  });
  if (const Difference difference = first_difference(communicator_.compare(site, own.text()));
      difference.rank != 0) {
    communicator_.refuse(
        error_text(site.operation, "ranks would send tensors in different ways: ", "rank 0 has ",
                   difference.first, ", and rank ", difference.rank, " has ", difference.theirs,
                   ". Use the same build and settings on all."));
  }
  settings_[device.type()] = std::make_unique<Settings>(own);
  if (!device.is_cpu()) {
    accelerator_ = device;
    communicator_.monitor().note_accelerator();
  }
}

bool Backends::is_ordered_on_host() const {
  const auto settings = settings_.find(c10::kCPU);
  return settings != settings_.end() && settings->second->form != Form::kNative;
}

std::shared_ptr<Collectives> Backends::of_all(const Site& site, at::Device device) {
  auto ranks = std::make_shared<std::vector<int>>(communicator_.size());
  std::iota(ranks->begin(), ranks->end(), 0);
  const Subgroup::Slice all{.first = 0, .stride = 1, .size = communicator_.size()};
  return of(site, {std::move(ranks), all, communicator_.rank()}, device);
}

std::shared_ptr<Collectives> Backends::of(const Site& site, const Subgroup& ranks,
                                          at::Device device) {
  prepare(site, device);
  const Key key{ranks.ranks(), device.type()};
  if (const auto known = chosen_.find(key); known != chosen_.end()) {
    return known->second;
  }
  const Settings& settings = *settings_.at(device.type());
  Choice choice{.form = settings.form.value_or(device.is_cpu() ? Form::kOrdered : Form::kNative),
                .backend = nullptr};
  if (ranks.size() > 1) {
    communicator_.await(site, [&](Clock::time_point /*deadline*/) {
      choice = device.is_cpu() ? choose_for_host(key.first, settings)
                               : choose_for_accelerator(key.first, device, settings);
    });
  }
  return chosen_[key] = std::make_shared<Collectives>(communicator_, ranks.index(), ranks.size(),
                                                      choice.form, std::move(choice.backend));
}

c10::intrusive_ptr<c10d::ProcessGroup> Backends::lent(const Key& key) const {
  const auto& [ranks, type] = key;
  for (const Loan& loan : loans_) {
    const std::string name = loan.ranks == ranks ? backend_name(*loan.group, type) : "";
    if (!name.empty() && (type == c10::kCPU || name != "gloo")) {
      return loan.group;
    }
  }
  return {};
}

Backends::Choice Backends::choose_for_host(const std::vector<int>& ranks,
                                           const Settings& settings) {
  const Form form = settings.form.value_or(Form::kOrdered);
  const auto group = lent({ranks, c10::kCPU});
  if (group && (form == Form::kNative || !communicator_.has_shared_memory())) {
    if (form == Form::kOrdered && group->hasBackends() &&
        backend_name(*group, c10::kCPU) == "gloo") {
      return {form, std::make_shared<SendBackend>(communicator_, ranks,
                                                  transport_on(communicator_, group, ranks))};
    }
    return {form, backend_on(communicator_, group, c10::kCPU)};
  }
  if (form == Form::kOrdered || !communicator_.has_peers()) {
    return {Form::kOrdered, std::make_shared<SendBackend>(communicator_, ranks)};
  }
  const auto make_gloo = [&](Communicator& communicator, const Rendezvous& at) {
    const GlooOptions options{.rank = at.index,
                              .size = at.size,
                              .timeout = communicator.timeout(),
                              .on_one_host = is_on_one_host_};
    return backend_on(communicator, make_gloo_backend(at.store, options), c10::kCPU);
  };
  return {form, made(ranks, at::kCPU, {make_gloo})};
}

Backends::Choice Backends::choose_for_accelerator(const std::vector<int>& ranks, at::Device device,
                                                  const Settings& settings) {
  std::shared_ptr<Backend> backend;
  if (const auto group = lent({ranks, device.type()}); group && !settings.goes_through_host) {
    backend = backend_on(communicator_, group, device.type());
  } else if (!settings.goes_through_host && communicator_.has_peers()) {
    backend = made(ranks, device, {factory_, plugin_factory(device.type())});
  }
  if (backend) {
    return {settings.form.value_or(Form::kNative), std::move(backend)};
  }
  const Choice on_host = choose_for_host(ranks, settings);
  return {on_host.form, through_host(communicator_, on_host.backend, index_in(ranks),
                                     static_cast<int>(ranks.size()))};
}

std::shared_ptr<Backend> Backends::made(const std::vector<int>& ranks, at::Device device,
                                        const std::vector<BackendFactory>& factories) {
  std::shared_ptr<Backend>& backend = made_[{ranks, device.type()}];
  const std::string prefix =
      c10::str("collectives/", device.type(), "/", hash_of(serialize(ranks)));
  for (const BackendFactory& factory : factories) {
    if (!backend && factory) {
      backend =
          factory(communicator_, {.store = c10::make_intrusive<c10d::PrefixStore>(prefix, store_),
                                  .index = index_in(ranks),
                                  .size = static_cast<int>(ranks.size()),
                                  .device = device});
    }
  }
  return backend;
}

int Backends::index_in(const std::vector<int>& ranks) const {
  return static_cast<int>(std::ranges::find(ranks, communicator_.rank()) - ranks.begin());
}

std::string Backends::text(at::Device device) const {
  for (const auto& [key, collectives] : chosen_) {
    if (key.second == device.type() && collectives->backend() != nullptr) {
      return c10::str("through ", collectives->backend()->name(), " (",
                      name_of_form(collectives->form()), ")");
    }
  }
  return {};
}

void Backends::check() const {
  for (const auto& [key, backend] : made_) {
    if (backend) {
      backend->check();
    }
  }
}

void Backends::abort() {
  for (const auto& [key, collectives] : chosen_) {
    if (collectives->backend() != nullptr) {
      collectives->backend()->abort();
    }
  }
}

}  // namespace shardine::detail

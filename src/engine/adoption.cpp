#include "engine/adoption.h"

#include "comm/backends.h"
#include "comm/exchanges.h"
#include "compat/tensor.h"
#include "device/checksum.h"
#include "device/host_memory.h"

#include <algorithm>
#include <set>

namespace shardine::detail {

bool has_moved(const Parameter& parameter, int rank) {
  const at::Tensor shard = parameter.storage().shard();
  if (shard.is_meta()) {
    throw Error(error_text("forward", "the weight ", parameter.title(), " is on the meta device. ",
                           "Call to_empty() and initialize or load the model first."));
  }
  // Our optimizers bump the counter of the local shard, DTensor operations that of the wrapper.
  share_version_counter(shard, parameter.binding().handle());
  if (parameter.storage().is_placed(shard)) {
    return parameter.has_custom_all_gather() && !parameter.storage().entry()->is_for_custom;
  }
  check_shardable(parameter.name(), shard);
  if (parameter.policy().offload && !shard.is_cpu()) {
    throw Error(error_text("forward", "the weight ", parameter.title(),
                           " is offloaded, but its shard ", "was moved to ", shard.device(),
                           ". Keep an offloaded model on the CPU."));
  }
  if (const auto expected = parameter.spec().box().sizes; !shard.sizes().equals(expected)) {
    throw Error(error_text("forward", "rank ", rank, "'s shard of ", parameter.title(),
                           " has shape ", shard.sizes(), ", expected ", at::IntArrayRef(expected),
                           ". Change shapes before sharding, and write values with copy_."));
  }
  return true;
}

namespace {

uint64_t digest_of_model(const ParameterList& parameters) {
  std::vector<uint64_t> facts;
  for (const auto& parameter : parameters) {
    const at::Tensor& handle = parameter->binding().handle();
    facts.insert(facts.end(), {parameter->id(), parameter->options().sharded_at,
                               static_cast<uint64_t>(handle.scalar_type()),
                               static_cast<uint64_t>(gradient_dtype_of(handle)),
                               static_cast<uint64_t>(handle.requires_grad()),
                               static_cast<uint64_t>(handle.device().type()),
                               static_cast<uint64_t>(parameter->has_custom_all_gather())});
    facts.insert(facts.end(), parameter->spec().shape().begin(), parameter->spec().shape().end());
  }
  return hash_of(serialize(facts));
}

[[noreturn]] void explain_difference(Communicator& communicator, const Site& site,
                                     const ParameterList& parameters) {
  std::string lines;
  for (const auto& parameter : parameters) {
    const at::Tensor& handle = parameter->binding().handle();
    lines += c10::str(parameter->title(), " as ", handle.requires_grad() ? "trainable " : "frozen ",
                      describe(parameter->spec().shape(), handle.scalar_type()), " on ",
                      handle.device().type(),
                      gradient_dtype_of(handle) == handle.scalar_type()
                          ? ""
                          : c10::str(" with grad_dtype ", gradient_dtype_of(handle)),
                      parameter->has_custom_all_gather() ? " with a custom all-gather" : "", "\n");
  }
  const Difference difference = first_difference(communicator.agree(site, lines));
  communicator.refuse(
      difference.rank != 0
          ? error_text(site.operation, "ranks disagree in ", site.topic, ": rank 0 has ",
                       difference.first, "; rank ", difference.rank, " has ", difference.theirs,
                       ". Freeze, cast, move and replace weights alike on every rank.")
          : error_text(
                site.operation, "ranks disagree in ", site.topic,
                ": they called different models of ",
                "the same kind, or only some replaced a weight. Do the same on every rank."));
}

/// What one rank has when a pass opens.
struct ModelReport {
  uint64_t digest = 0;
  std::vector<uint64_t> moved = {};   ///< indices of parameters
  std::vector<int64_t> scalars = {};  ///< checksums of those on the host
  BufferReports buffers = {};
  uint64_t retained = 0;
  uint64_t needs = 0;

  static auto fields(auto& self) {
    return std::tie(self.digest, self.moved, self.scalars, self.buffers, self.retained, self.needs);
  }
};

ModelReport report_on_model(WeightStore& weights, const ParameterList& parameters, int rank) {
  ModelReport report;
  for (size_t index = 0; index < parameters.size(); ++index) {
    Parameter& parameter = *parameters[index];
    parameter.binding().update_shard();
    if (has_moved(parameter, rank) || parameter.id() == 0 ||
        std::exchange(parameter.use().may_differ, false)) {
      report.moved.push_back(index);
    } else {
      weights.publish(parameter);
      if (const at::Tensor& bytes = parameter.storage().shard_bytes();
          parameter.spec().shape().empty() && bytes.is_cpu()) {
        report.scalars.push_back(checksum_of(bytes));
      }
    }
    parameter.unsharded().follow_handle();
  }
  report.digest = digest_of_model(parameters);
  return report;
}

/// Which parameters must be placed anew, because of what any rank has.
std::vector<bool> moved_on_any_rank(const ParameterList& parameters,
                                    const std::vector<ModelReport>& reports) {
  std::vector<bool> is_moved(parameters.size());
  for (const ModelReport& report : reports) {
    for (const uint64_t index : report.moved) {
      is_moved[index] = true;
    }
    // Ranks that initialize a scalar at random draw different values.
    for (size_t index = 0; report.scalars != reports[0].scalars && index < parameters.size();
         ++index) {
      is_moved[index] = is_moved[index] || parameters[index]->spec().shape().empty();
    }
  }
  return is_moved;
}

void copy_first_replica(Communicator& communicator, const Site& site,
                        const ParameterList& parameters) {
  for (auto first = parameters.begin(); first != parameters.end();) {
    // The host's own backend serves a shard that is offloaded.
    const RankMesh& mesh = (*first)->spec().mesh();
    const at::Device device = (*first)->storage().shard_layout().device;
    std::vector<at::Tensor> shards;
    for (; first != parameters.end() && (*first)->spec().mesh() == mesh &&
           (*first)->storage().shard_layout().device == device;
         ++first) {
      shards.push_back((*first)->storage().shard_bytes());
    }
    if (mesh.replicas() > 1) {
      broadcast_together(*communicator.backends().of(site, mesh.replica_group(mesh.rank()), device),
                         site, shards);
    }
  }
}

void place_anew(Communicator& communicator, WeightStore& weights, const Site& site,
                const ParameterList& moved) {
  // A shard with few rows cannot show its memory format; the first shard has the most.
  std::vector<at::MemoryFormat> formats;
  for (const auto& parameter : moved) {
    formats.push_back(parameter->storage().shard().suggest_memory_format());
  }
  const auto formats_by_rank = communicator.agree(site, formats);
  for (size_t i = 0; i < moved.size(); ++i) {
    moved[i]->set_layout(formats_by_rank[moved[i]->spec().mesh().ranks()[0]][i]);
  }
  return_freed_memory();  // the weights as they were built
  weights.place(site, moved);
  return_freed_memory();  // and the shards as they were
  communicator.agree(site);
  // Ranks that initialized their shards at random drew different values.
  copy_first_replica(communicator, site, moved);
  for (const auto& parameter : moved) {
    weights.publish(*parameter);
  }
  communicator.agree(site);
}

}  // namespace

Adoption agree_and_adopt(Communicator& communicator, Route& route, const Site& site,
                         const ParameterList& parameters, BufferReports buffers, uint64_t needs) {
  WeightStore& weights = route.weights();
  ModelReport own = report_on_model(weights, parameters, communicator.rank());
  own.buffers = std::move(buffers);
  own.retained = weights.check_retained(site, parameters);
  own.needs = needs;
  std::vector<ModelReport> reports = communicator.compare(site, own);
  std::set<std::pair<uint64_t, uint64_t>> all_needs;
  Adoption adoption;
  for (ModelReport& report : reports) {
    if (report.digest != own.digest) {
      explain_difference(communicator, site, parameters);
    }
    adoption.buffer_reports.push_back(std::move(report.buffers));
    adoption.keeps_retained = adoption.keeps_retained && report.retained == own.retained;
    all_needs.emplace(report.needs, report.retained);
  }
  const auto key_for = [&](uint64_t model) { return hash_of(serialize(all_needs), model); };
  adoption.schedule_key = key_for(own.digest);
  const std::vector<bool> is_moved = moved_on_any_rank(parameters, reports);
  ParameterList moved;
  ParameterList unchecked;  // scalars that the host could compare only by waiting for their device
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto& parameter = parameters[index];
    if (is_moved[index]) {
      moved.push_back(parameter);
    } else if (parameter->spec().shape().empty() && !parameter->storage().shard_bytes().is_cpu()) {
      unchecked.push_back(parameter);
    }
  }
  if (!unchecked.empty()) {
    copy_first_replica(communicator, site, unchecked);
  }
  if (moved.empty()) {
    return adoption;
  }
  route.schedule().forget_all();
  place_anew(communicator, weights, site, moved);
  for (const auto& parameter : moved) {
    parameter->unsharded().follow_handle();
  }
  std::erase_if(moved, [](const auto& parameter) { return parameter->id() != 0; });
  // The count of agreements is the one number that all ranks share and that never repeats.
  uint64_t id = communicator.agreements() << Parameter::kBitsWithinAdoption;
  for (const auto& parameter : moved) {
    parameter->set_id(id++);
  }
  adoption.added = std::move(moved);
  adoption.schedule_key = key_for(digest_of_model(parameters));
  return adoption;
}

}  // namespace shardine::detail

#include "engine/adoption.h"

#include "comm/collectives.h"
#include "device/host_memory.h"
#include "engine/edits/edits.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace shardine::detail {
namespace {

/// Whether the shard has moved. Throws if it cannot be used where it is now.
bool has_moved(const Parameter& parameter, int rank) {
  const at::Tensor shard = parameter.shard();
  if (shard.is_meta()) {
    throw Error(error_text("forward", "the weight ", parameter.title(), " is on the meta device. ",
                           "Call to_empty() and initialize or load the model first."));
  }
  // Our optimizers bump the counter of the local rows, DTensor operations that of the wrapper.
  if (const at::Tensor& handle = parameter.binding().handle();
      !handle.is_inference() && !shard.is_inference()) {
    torch::autograd::impl::set_version_counter(shard,
                                               torch::autograd::impl::version_counter(handle));
  }
  if (parameter.is_placed(shard)) {
    return false;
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

uint64_t digest_of_model(const ParameterList& parameters) {
  std::vector<uint64_t> facts;
  for (const auto& parameter : parameters) {
    const at::Tensor& handle = parameter->binding().handle();
    facts.insert(facts.end(), {parameter->id, static_cast<uint64_t>(handle.scalar_type()),
                               static_cast<uint64_t>(handle.requires_grad()),
                               static_cast<uint64_t>(handle.device().type())});
    facts.insert(facts.end(), parameter->spec().shape().begin(), parameter->spec().shape().end());
  }
  return hash_of(pack(facts));
}

[[noreturn]] void explain_difference(Communicator& communicator, const Site& site,
                                     const ParameterList& parameters) {
  std::string lines;
  for (const auto& parameter : parameters) {
    const at::Tensor& handle = parameter->binding().handle();
    lines += c10::str(parameter->title(), " as ", handle.requires_grad() ? "trainable " : "frozen ",
                      describe(parameter->spec().shape(), handle.scalar_type()), " on ",
                      handle.device().type(), "\n");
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

/// Which parameters must be placed anew, because of what any rank has.
std::vector<bool> agree_and_compare(Communicator& communicator, const Site& site,
                                    const ParameterList& parameters, std::string_view own_body,
                                    std::vector<std::string>& bodies) {
  std::vector<uint64_t> moved;
  std::string replicas;
  for (size_t index = 0; index < parameters.size(); ++index) {
    Parameter& parameter = *parameters[index];
    if (has_moved(parameter, communicator.rank()) || parameter.id == 0) {
      moved.push_back(index);
    } else {
      Exchange::publish(parameter);
      if (parameter.spec().shape().empty() && parameter.rows().is_cpu()) {
        replicas += std::to_string(checksum_of(parameter.rows()).item<int64_t>());
      }
    }
    parameter.follow_handle();
  }
  const std::string model = std::to_string(digest_of_model(parameters));

  std::vector<std::vector<std::string>> reports;
  for (const std::string& body :
       communicator.agree(site, join_parts({model, pack(moved), replicas, own_body}))) {
    if (reports.emplace_back(split_parts(body))[0] != model) {
      explain_difference(communicator, site, parameters);
    }
  }
  std::vector<bool> is_moved(parameters.size());
  for (const auto& report : reports) {
    bodies.push_back(report[3]);
    for (const uint64_t index : unpack<uint64_t>(report[1])) {
      is_moved[index] = true;
    }
    // Ranks that initialize a scalar at random draw different values.
    for (size_t index = 0; report[2] != replicas && index < parameters.size(); ++index) {
      is_moved[index] = is_moved[index] || parameters[index]->spec().shape().empty();
    }
  }
  return is_moved;
}

void copy_first_replica(Communicator& communicator, const Site& site,
                        const ParameterList& parameters) {
  communicator.wait(site, communicator.post(site, [&](Transfer& transfer) {
    for (const auto& parameter : parameters) {
      const Subgroup replicas = parameter->spec().replica_group();
      if (replicas.index() != 0) {
        transfer.receives.push_back({replicas[0], parameter->rows()});
        continue;
      }
      for (const int peer : replicas.peers()) {
        transfer.sends.push_back({peer, parameter->rows()});
      }
    }
  }));
}

void place_anew(Communicator& communicator, Exchange& exchange, const Site& site,
                const ParameterList& moved) {
  // A shard with few rows cannot show its memory format; the first shard has the most.
  std::vector<at::MemoryFormat> formats;
  for (const auto& parameter : moved) {
    formats.push_back(parameter->shard().suggest_memory_format());
  }
  const auto formats_by_rank = communicator.agree(site, formats);
  for (size_t i = 0; i < moved.size(); ++i) {
    moved[i]->set_layout(formats_by_rank[moved[i]->spec().mesh().ranks()[0]][i]);
  }
  return_freed_memory();  // the weights as they were built
  exchange.place(site, moved);
  return_freed_memory();  // and the shards as they were
  communicator.agree(site);
  // Ranks that initialized their shards at random drew different values.
  copy_first_replica(communicator, site, moved);
  for (const auto& parameter : moved) {
    Exchange::publish(*parameter);
  }
  communicator.agree(site);
}

}  // namespace

void check_shardable(const std::string& name, const at::Tensor& tensor) {
  const auto refuse = [&](const auto&... why) {
    throw std::invalid_argument(error_text("shard", "'", name, "' ", why...));
  };
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    refuse("is not a dense tensor. Make it dense, or keep it as a buffer.");
  }
  if (tensor.requires_grad() && !can_sum(tensor.scalar_type())) {
    refuse("has dtype ", tensor.scalar_type(),
           ", whose gradients cannot be summed. Cast or freeze it.");
  }
}

Adoption agree_and_adopt(Communicator& communicator, Exchange& exchange, const Site& site,
                         const ParameterList& parameters, std::string_view body) {
  Adoption adoption;
  const std::vector<bool> is_moved =
      agree_and_compare(communicator, site, parameters, body, adoption.bodies);
  ParameterList moved;
  ParameterList unchecked;  // scalars that the host could compare only by waiting for their device
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto& parameter = parameters[index];
    if (is_moved[index]) {
      moved.push_back(parameter);
    } else if (parameter->spec().shape().empty() && !parameter->rows().is_cpu()) {
      unchecked.push_back(parameter);
    }
  }
  if (!unchecked.empty()) {
    copy_first_replica(communicator, site, unchecked);
  }
  if (moved.empty()) {
    return adoption;
  }
  place_anew(communicator, exchange, site, moved);
  for (const auto& parameter : moved) {
    parameter->follow_handle();
  }
  std::erase_if(moved, [](const auto& parameter) { return parameter->id != 0; });
  // The count of agreements is the one number that all ranks share and that never repeats.
  uint64_t id = communicator.agreements() << 24U;
  for (const auto& parameter : moved) {
    parameter->id = id++;
  }
  adoption.added = std::move(moved);
  return adoption;
}

}  // namespace shardine::detail
